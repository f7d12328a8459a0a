"""The progress of a run whose phases follow each other, with a line for each quantized part."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from nybble_model.progress import format_duration, reporting, say, stage


class Progress:
    """The progress of one phase after another."""

    def __init__(self, open_phase: ExitStack) -> None:
        self._open_phase = open_phase

    def begin(self, phase: str, num_steps: int) -> None:
        """Start a phase, which ends the one before."""
        self._open_phase.close()
        self._stage = self._open_phase.enter_context(stage(phase, num_steps))
        say(f"{phase}...")

    def tick(self) -> None:
        """Count a step as done."""
        self._stage.advance()

    def report(self, step: str, errors: Mapping[str, float], *, is_typical: bool) -> None:
        """Count a step as done, and print its matrices' errors. Only typical steps foretell the time left."""
        self._stage.advance(is_typical=is_typical)
        status = self._stage.status
        position = f"{status.done}/{status.total}"
        left_s = status.left_s()
        if left_s is not None:
            position += f", {format_duration(left_s)} left"
        line = f"[{position}] {step}"
        if errors:
            line += " error: " + " ".join(f"{name.rpartition('.')[2]} {error:.1%}" for name, error in errors.items())
        say(line)


@contextmanager
def show_progress(*, quiet: bool, title: str = "Working") -> Iterator[Progress]:
    """A `Progress` on the display of the job that is running, or else on one of its own."""
    with reporting(title, quiet=quiet), ExitStack() as open_phase:
        yield Progress(open_phase)
