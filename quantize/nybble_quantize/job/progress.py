"""Shows a run's progress: lines of text, and on a terminal a bar as well."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich import progress as bars
from rich.console import Console

log = logging.getLogger(__name__)


class Progress:
    """The progress of one phase after another."""

    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("")

    def begin(self, phase: str, num_steps: int) -> None:
        """Start a phase."""
        self._bar.reset(self._task, description=phase, total=num_steps)
        self._say(f"{phase}...")
        self._num_steps = num_steps
        self._num_done = 0
        self._step_started_s = time.monotonic()
        self._durations_s: list[float] = []

    def tick(self) -> None:
        """Count a step as done."""
        self._num_done += 1
        self._bar.advance(self._task)

    def report(self, step: str, errors: Mapping[str, float], *, is_typical: bool) -> None:
        """Count a step as done, and print its matrices' errors. Only typical steps foretell the time left."""
        self.tick()
        now_s = time.monotonic()
        if is_typical:
            self._durations_s.append(now_s - self._step_started_s)
        self._step_started_s = now_s

        position = f"{self._num_done}/{self._num_steps}"
        if self._durations_s:
            left_s = fmean(self._durations_s) * (self._num_steps - self._num_done)
            position += f", {timedelta(seconds=round(left_s))} left"
        line = f"[{position}] {step}"
        if errors:
            line += " error: " + " ".join(f"{name.rpartition('.')[2]} {error:.1%}" for name, error in errors.items())
        self._say(line)

    def _say(self, line: str) -> None:
        console = self._bar.console
        if console.quiet or console.is_terminal or not log.isEnabledFor(logging.INFO):
            console.print(line, soft_wrap=True)
        else:  # in a server's or a job's log, in the format of the rest
            log.info(line)


@contextmanager
def show_progress(*, quiet: bool) -> Iterator[Progress]:
    """A `Progress` on standard error."""
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        yield Progress(bar)
