"""The places where progress is shown: a log, a terminal and a notebook. Each repeats the status on a heartbeat."""

import contextlib
import html
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from nybble_model.progress.status import Status, format_duration

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 5.0  # half of the ten seconds that a user should ever wait for news, which allows for a busy machine
_REDRAW_INTERVAL_S = 0.5
_BAR_WIDTH = 20


class Display(Protocol):
    """Where a job's progress goes."""

    def show(self, status: Status) -> None:
        """Take note of the status. It is called at every step, so it must be quick."""

    def say(self, line: str) -> None:
        """Report an event now."""


class NoDisplay:
    """The display of a quiet job."""

    def show(self, status: Status) -> None:
        pass

    def say(self, line: str) -> None:
        pass


class LineDisplay:
    """Writes a line for each event, and the status whenever it has written nothing for `LOG_INTERVAL_S`."""

    def __init__(self, title: str, write: Callable[[str], None] = log.info) -> None:
        self.status = Status.starting(title)
        self._write = write
        self._written_s = time.monotonic()

    def show(self, status: Status) -> None:
        self.status = status

    def say(self, line: str) -> None:
        self._written_s = time.monotonic()
        self._write(line)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The heartbeat runs inside this."""
        return _heartbeat(self._break_silence)

    def _break_silence(self) -> None:
        if time.monotonic() - self._written_s >= LOG_INTERVAL_S:
            self._written_s = time.monotonic()
            self._write_status(self.status)

    def _write_status(self, status: Status) -> None:
        self._write(status.describe())


class TerminalDisplay:
    """A bar for each running stage, below the lines of events. The bars go when the job ends."""

    def __init__(self, title: str, console: "Console") -> None:
        self._status = Status.starting(title)
        self._console = console

    def show(self, status: Status) -> None:
        self._status = status

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The bars are redrawn inside this."""
        from rich.live import Live

        terminal = sys.stderr
        handlers = [*logging.getLogger("nybble_model").handlers, *logging.getLogger().handlers]
        on_terminal = [each for each in handlers if isinstance(each, logging.StreamHandler) and each.stream is terminal]
        live = Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=1 / _REDRAW_INTERVAL_S,
            transient=True,
            redirect_stdout=False,
        )
        with live, contextlib.ExitStack() as stack:
            for handler in on_terminal:  # rich has replaced sys.stderr with a stream that writes above the bars
                handler.setStream(sys.stderr)
                stack.callback(handler.setStream, terminal)
            yield

    def _render(self) -> "RenderableType":
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        rows = Table.grid(padding=(0, 1))
        for stage in self._status.stages:
            rows.add_row(ProgressBar(stage.total, stage.done, width=_BAR_WIDTH), stage.describe())
        return rows


class NotebookDisplay:
    """One output of a notebook's cell, updated in place. It is plain HTML, so it needs no ipywidgets."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._status = Status.starting(title)
        self._last_event = ""

    def show(self, status: Status) -> None:
        self._status = status

    def say(self, line: str) -> None:
        self._last_event = line

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The output is updated inside this. Afterwards it says how long the job took."""
        display: Any = sys.modules["IPython.display"].display  # IPython is no dependency, but its kernel has loaded it
        started_s = time.monotonic()
        output = display(self._render(), raw=True, display_id=True)
        ending = "stopped after"
        try:
            with _heartbeat(lambda: output.update(self._render(), raw=True)):
                yield
            ending = "done in"
        finally:
            summary = f"{self._title}: {ending} {format_duration(time.monotonic() - started_s)}"
            output.update({"text/plain": summary, "text/html": f"<div>{html.escape(summary)}</div>"}, raw=True)

    def _render(self) -> dict[str, str]:
        lines = []
        rows = []
        for stage in self._status.stages:
            lines.append(stage.describe())
            value = "" if stage.fraction is None else f' value="{stage.fraction:.3f}"'
            rows.append(f"<div><progress{value}></progress> {html.escape(lines[-1])}</div>")
        if self._last_event:
            lines.append(self._last_event)
            rows.append(f"<div><small>{html.escape(self._last_event)}</small></div>")
        return {"text/plain": "\n".join(lines), "text/html": "".join(rows)}


@contextlib.contextmanager
def open_display(title: str) -> Iterator[Display]:
    """The display that suits where this process runs, with its heartbeat going."""
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    display: LineDisplay | NotebookDisplay | TerminalDisplay
    if console.is_jupyter:
        display = NotebookDisplay(title)
    elif console.is_interactive:
        display = TerminalDisplay(title, console)
    elif log.isEnabledFor(logging.INFO) and log.hasHandlers():  # in a job's log, in the format of the rest
        display = LineDisplay(title)
    else:
        display = LineDisplay(title, console.out)
    with display.running():
        yield display


@contextlib.contextmanager
def _heartbeat(beat: Callable[[], None]) -> Iterator[None]:
    """Call `beat` from another thread, again and again, while the code inside runs."""
    stopped = threading.Event()

    def run() -> None:
        while not stopped.wait(_REDRAW_INTERVAL_S):
            beat()

    thread = threading.Thread(target=run, name="nybble-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
