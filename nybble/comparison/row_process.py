"""A fresh process for one row, so that the row's peak memory is its own and not that of an earlier row or a notebook.

It is started as a module. `multiprocessing` would run the caller's script again, unless that has a `__main__` guard.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from nybble_model.errors import NybbleError
from nybble_model.progress import Stage, StageStatus, Status, reporting_to, stage

T = TypeVar("T")

_MODULE = "nybble.comparison.row_process"


class RowProcess:
    """Calls functions in a child process, which starts at the first call and ends with the `with` block."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        """`warn` is given each warning that the child logs."""
        self._warn = warn
        self._resources = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The result of a module's function. Its progress shows here, and its NybbleError is raised here."""
        if self._process is None:
            self._process = self._start()
        try:
            with stage("Starting a process"):
                self._connection.send((function, arguments))
            result: T = self._follow()
        except (EOFError, ConnectionError):
            raise self._death(self._process.wait()) from None
        return result

    def _start(self) -> "subprocess.Popen[bytes]":
        self._output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        self._connection, childs_end = Pipe()
        self._resources.enter_context(self._connection)
        with childs_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(childs_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[childs_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},  # a notebook may add to it
            )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)  # a quantization resumes from its journal, however it ends
        return process

    def _follow(self) -> Any:
        """Repeat the child's stages and warnings until its call ends."""
        shown: Stage | None = None
        with contextlib.ExitStack() as open_stage:
            while True:
                kind, value = self._connection.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                if kind == "warning":
                    self._warn(value)
                    continue
                if shown is None or shown.status.name != value.name or shown.status.done > value.done:
                    open_stage.close()
                    shown = open_stage.enter_context(stage(value.name, value.total, value.unit))
                if value.done > shown.status.done:
                    shown.advance(value.done - shown.status.done)

    def _death(self, status: int) -> NybbleError:
        if status == -signal.SIGKILL:
            cause = "The row's process was killed, most likely because memory ran out."
            return NybbleError(cause, "Free some, or use fewer --samples or a shorter --seq-len.")
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines() or ["no message"]
        return NybbleError(f"The row's process ended with status {status} ({lines[-1]}).", "Repeat the command.")


class _Parent(logging.Handler):
    """In the child: the progress display and the log handler, which both send to the parent."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection
        self._sending = threading.RLock()
        self._last_stage: StageStatus | None = None

    def send(self, kind: str, value: object) -> None:
        with self._sending:
            self._connection.send((kind, value))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warning", record.getMessage())

    def show(self, status: Status) -> None:
        if status.main_stage != self._last_stage:
            self._last_stage = status.main_stage
            self.send("stage", status.main_stage)

    def say(self, line: str) -> None:
        """Each layer's errors are in the checkpoint's report, and would bury the rows here."""


def _end_with_parent() -> None:
    """Standard input closes when the parent ends, even if that is killed."""
    os.read(0, 1)
    os._exit(1)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    parent = _Parent(connection)
    logging.getLogger().addHandler(parent)
    while True:
        function, arguments = connection.recv()
        try:
            with reporting_to(parent, "Working"):
                result = function(*arguments)
        except NybbleError as error:
            parent.send("error", error)
        except Exception:  # a fault of ours, whose traceback the parent must show
            parent.send("error", RuntimeError(f"The row's process failed:\n{traceback.format_exc()}"))
        else:
            parent.send("result", result)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
