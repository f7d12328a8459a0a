"""Shows a run's progress: lines of text, and on a terminal a bar as well."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("")

    def begin(self, phase: str, num_steps: int) -> None:
        self._bar.reset(self._task, description=phase, total=num_steps)
        self._say(f"{phase}...")
        self._num_steps, self._num_done, self._since = num_steps, 0, time.monotonic()
        self._durations: list[float] = []

    def tick(self) -> None:
        self._num_done += 1
        self._bar.advance(self._task)

    def report(self, step: str, errors: Mapping[str, float], *, is_typical: bool) -> None:
        """A step is done. Only typical ones say anything of the time that is left."""
        self.tick()
        self._durations += [time.monotonic() - self._since] * is_typical
        self._since, left = time.monotonic(), ""
        if self._durations:
            seconds = sum(self._durations) / len(self._durations) * (self._num_steps - self._num_done)
            left = f", {timedelta(seconds=round(seconds))} left"
        by_layer = "".join(f" {name.rpartition('.')[2]} {error:.1%}" for name, error in errors.items())
        line = f"[{self._num_done}/{self._num_steps}{left}] {step}{by_layer and ' error:'}{by_layer}"
        self._say(line)

    def _say(self, line: str) -> None:
        console = self._bar.console
        if console.quiet or console.is_terminal or not log.isEnabledFor(logging.INFO):
            console.print(line, soft_wrap=True)
        else:  # in a server's or a job's log, in the format of the rest
            log.info(line)


@contextmanager
def show_progress(*, quiet: bool) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        yield Progress(bar)
