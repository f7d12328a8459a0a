"""Shows a run's progress: a line for each step, and on a terminal a bar as well."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


@contextmanager
def show_progress(num_steps: int, *, quiet: bool) -> Iterator[Callable[[str, Mapping[str, float]], None]]:
    """Gives a function to call after each step, with the step's name and the errors of its layers."""
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    columns = ("Quantizing", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    started = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task("", total=num_steps)

        def report(step: str, errors: Mapping[str, float]) -> None:
            nonlocal started
            bar.advance(task)
            done = int(bar.tasks[0].completed)
            if done == 1:  # the embedding, whose time says nothing of a block's
                started, left = time.monotonic(), ""
            else:
                seconds = (time.monotonic() - started) / (done - 1) * (num_steps - done)
                left = f", {timedelta(seconds=round(seconds))} left"
            by_layer = " ".join(f"{name.rpartition('.')[2]} {error:.1%}" for name, error in errors.items())
            console.print(f"[{done}/{num_steps}{left}] {step} error: {by_layer}", soft_wrap=True)

        yield report
