"""Keeps the stages of the job that the calling thread runs, and tells its display of each change."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar

from nybble_model.progress.displays import Display, NoDisplay, open_display
from nybble_model.progress.status import StageStatus, Status, Unit

T = TypeVar("T")


class _Job:
    """The open stages under one `reporting`."""

    def __init__(self, title: str, display: Display) -> None:
        self.display = display
        self.stages: list[Stage] = []
        self.lock = threading.RLock()  # reentrant, as the garbage collector may close a `tracked` at any time
        self._between_stages = Status.starting(title)

    def publish(self) -> None:
        with self.lock:
            running = tuple(stage.status for stage in self.stages if not stage.status.is_finished)
            self.display.show(Status(running) if running else self._between_stages)


_current_job: ContextVar[_Job | None] = ContextVar("current_job", default=None)


class Stage:
    """Counts the steps of one part of a job, and estimates the time left from them. Any thread may advance it."""

    def __init__(self, job: _Job, name: str, total: int | None, unit: Unit) -> None:
        self._job = job
        self._advanced_s = time.monotonic()
        self.status = StageStatus(name=name, started_s=self._advanced_s, total=total, unit=unit)
        self._timed_s = 0.0
        self._timed_amount = 0

    def advance(self, amount: int = 1, *, is_typical: bool = True) -> None:
        """Count that many steps or bytes as done. Only typical ones foretell the time left."""
        with self._job.lock:
            now_s = time.monotonic()
            if is_typical:
                self._timed_s += now_s - self._advanced_s
                self._timed_amount += amount
            self._advanced_s = now_s

            status = replace(self.status, done=self.status.done + amount)
            if status.total is not None and self._timed_amount > 0:
                unit_s = self._timed_s / self._timed_amount
                left_s = unit_s * (status.total - status.done)
                status = replace(status, ends_s=now_s + left_s, least_left_s=left_s - unit_s * amount)
            self.status = status
            self._job.publish()


@contextlib.contextmanager
def reporting(title: str, *, quiet: bool = False) -> Iterator[None]:
    """Show the progress of the code inside, under `title` wherever that names no stage.

    Inside another `reporting` it uses that one's display, so all that a quiet job calls is quiet.
    """
    with contextlib.ExitStack() as stack:
        if quiet:
            stack.enter_context(reporting_to(NoDisplay(), title))
        elif _current_job.get() is None:
            display = stack.enter_context(open_display(title))
            stack.enter_context(reporting_to(display, title))
        yield


@contextlib.contextmanager
def reporting_to(display: Display, title: str) -> Iterator[None]:
    """Like `reporting`, on a display of the caller's own."""
    token = _current_job.set(_Job(title, display))
    try:
        yield
    finally:
        _current_job.reset(token)


@contextlib.contextmanager
def stage(name: str, total: int | None = None, unit: Unit = "steps") -> Iterator[Stage]:
    """Name what the code inside does. With a `total`, advancing the stage gives the time left."""
    job = _current_job.get() or _Job(name, NoDisplay())
    opened = Stage(job, name, total, unit)
    with job.lock:
        job.stages.append(opened)
        job.publish()
    try:
        yield opened
    finally:
        with job.lock:
            job.stages.remove(opened)
            job.publish()


def tracked(name: str, items: Collection[T]) -> Iterator[T]:
    """The items, each as one step of a stage."""
    with stage(name, len(items)) as steps:
        for item in items:
            yield item
            steps.advance()


def say(line: str) -> None:
    """Report something that has happened, such as a finished layer's errors."""
    job = _current_job.get()
    if job is not None:
        job.display.say(line)
