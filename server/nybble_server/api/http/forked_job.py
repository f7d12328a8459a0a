"""Runs one function in a forked process, where it cannot hold the GIL, has a memory limit and can be killed.

A fork starts in milliseconds with the tokenizer in place, and takes no memory when there is no job. A pool of spawned
processes would take a second to replace one that was killed, and hold a tokenizer in each.

Only the forking thread lives on in the child, so the function must use no lock, pipe or socket that it inherits.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import resource
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NoReturn

import psutil

MAX_BYTES = 1 << 30  # beyond what it inherits
_MAX_WALL_S = 300  # far more than any job takes; it ends a child whose parent was killed


class ChildDied(Exception):
    """The child ended before it had sent the next value, as it does when it runs out of memory."""


class ForkedJob:
    """A child process that sends back each value that `produce` yields. Close it in any case.

    The `shared` objects are not copied: a value that refers to one comes back referring to the parent's own.
    """

    def __init__(self, produce: Callable[[], Iterable[object]], shared: Sequence[object]) -> None:
        self._shared = shared
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(read_end, "rb")
        with os.fdopen(write_end, "wb") as childs_end:
            self._pid = os.fork()
            if self._pid == 0:
                _run_child(produce, shared, childs_end)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="forked job")

    async def receive(self) -> Any:
        """The next value. It is unpickled in a thread, which lets go of the GIL at each read of the pipe."""
        try:
            return await asyncio.wrap_future(self._reader.submit(_Unpickler(self._pipe, self._shared).load))
        except (EOFError, pickle.UnpicklingError):
            raise ChildDied from None

    def close(self) -> None:
        """End the child, whatever it is doing."""
        os.kill(self._pid, signal.SIGKILL)
        self._reader.submit(self._pipe.close)
        self._reader.submit(os.waitpid, self._pid, 0)
        self._reader.shutdown(wait=False)


def _run_child(produce: Callable[[], Iterable[object]], shared: Sequence[object], pipe: IO[bytes]) -> NoReturn:
    try:
        _detach(pipe.fileno())
        for value in produce():
            _Pickler(pipe, shared).dump(value)
            pipe.flush()
    except BaseException as error:
        if not isinstance(error, MemoryError | BrokenPipeError):
            os.write(2, f"A forked job failed with a {type(error).__name__}.\n".encode())
    finally:
        os._exit(0)


def _detach(kept_descriptor: int) -> None:
    """Let go of the parent's connections and signals, and take on the limits."""
    gc.disable()  # a collection would copy every inherited page, and close descriptors whose numbers are reused
    signal.set_wakeup_fd(-1)
    for stop in (signal.SIGINT, signal.SIGTERM):  # a draining server still needs the job
        signal.signal(stop, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MAX_WALL_S)
    os.closerange(3, kept_descriptor)
    os.closerange(kept_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + MAX_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))


def _shared_object(index: int) -> NoReturn:
    """Stands in a pickle for the lookup that `_Unpickler` puts in its place."""
    raise pickle.UnpicklingError(f"Only the parent has shared object {index}.")


class _Pickler(pickle.Pickler):
    """`persistent_id` is made for this, but would be called for every token id."""

    def __init__(self, file: IO[bytes], shared: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._indices = {id(value): index for index, value in enumerate(shared)}

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._indices:
            return _shared_object, (self._indices[id(value)],)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], shared: Sequence[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._shared.__getitem__ if found is _shared_object else found
