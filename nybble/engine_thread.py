"""Runs the engine of an `LLM` in a thread of its own.

Python raises KeyboardInterrupt in the main thread, between any two bytecodes. A caller that stepped the engine itself
could be stopped with half a plan sent to the ranks, or with other callers' tokens in hand. So callers touch nothing
shared but `SimpleQueue`s, whose operations are atomic, even in a generator that the garbage collector closes.
"""

import os
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from nybble_model.errors import NybbleError
from nybble_server.engine.messages import Abort, Output, Request

if TYPE_CHECKING:  # `import nybble` need not load the scheduler and the grammars
    from nybble_server.engine.core import Engine

Inbox = SimpleQueue[list[Output] | Exception]  # one call's outputs, a list for each step

_MAX_STEPS_AHEAD = 8  # of every reader, so that a stream which nobody reads takes no processor
_CHECK_INTERVAL_S = 0.5


class EngineThread:
    """The only user of an engine. Any thread may call its methods."""

    def __init__(self, engine: "Engine", set_up: Callable[[], None]) -> None:
        """Start the thread, and wait until it has run `set_up`."""
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inboxes: dict[int, Inbox] = {}  # by request id; only the engine's thread touches it
        self._is_closed = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="nybble-engine", daemon=True)
        is_set_up = threading.Event()
        self._commands.put(set_up)
        self._commands.put(is_set_up.set)
        self._thread.start()
        is_set_up.wait()

    def check_usable(self) -> None:
        """Raise NybbleError if the engine can take no more requests."""
        if self._is_closed:
            raise NybbleError("The LLM has been closed.", "Use it inside its `with` block, or load it again.")
        if os.getpid() != self._pid:
            raise NybbleError("An LLM does not work in a forked process.", "Load it in the process that uses it.")

    def submit(self, requests: Sequence[Request], inbox: Inbox) -> None:
        """Queue one call's requests, whose outputs will come to `inbox`."""
        self.check_usable()
        self._commands.put(partial(self._add, requests, inbox))

    def abort(self, request_ids: Iterable[int]) -> None:
        """End those of these requests that are still open."""
        self._commands.put(partial(self._remove, list(request_ids)))

    def call(self, function: Callable[[], None]) -> None:
        """Run a function on the engine's thread, between two steps. Its error is raised here."""
        self.check_usable()
        future: Future[None] = Future()

        def run() -> None:
            try:
                function()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        self._commands.put(run)
        while wait([future], _CHECK_INTERVAL_S).not_done:
            self.check_usable()
        future.result()

    def take(self, inbox: Inbox) -> list[Output]:
        """Wait for a call's next outputs. Raises if the engine has failed."""
        if inbox.empty():
            self._wake()  # it may have paused while this reader was behind
        outputs = self._wait(inbox)
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    def close(self) -> None:
        """End the workers and let go of the engine. Call it once.

        It waits for the step that is running, as Python cannot exit in the middle of one.
        """
        if os.getpid() != self._pid:
            return  # the workers are the parent's
        self._is_closed = True
        self._wake()
        self._engine.workers.close()
        if threading.current_thread() is not self._thread:  # the garbage collector may call from there
            self._thread.join()
            del self._engine

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _wait(self, inbox: Inbox) -> list[Output] | Exception:
        while True:
            try:
                return inbox.get(timeout=_CHECK_INTERVAL_S)
            except Empty:
                self.check_usable()

    def _run(self) -> None:
        while not self._is_closed:
            if self._commands.empty() and self._has_reader():
                self._step()
            else:
                self._commands.get()()

    def _has_reader(self) -> bool:
        return any(inbox.qsize() < _MAX_STEPS_AHEAD for inbox in self._inboxes.values())

    def _add(self, requests: Sequence[Request], inbox: Inbox) -> None:
        try:
            for request in requests:
                self._inboxes[request.id] = inbox
                self._engine.receive(request)
        except Exception as error:
            inbox.put(error)
            self._remove([request.id for request in requests])

    def _remove(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if self._inboxes.pop(request_id, None) is not None:
                self._engine.receive(Abort(request_id))

    def _fail_newest_call(self, error: Exception) -> None:
        """The others try again: without it they may fit in memory. If a rank has died, each fails in its turn."""
        traceback.clear_frames(error.__traceback__)  # or whoever keeps the error would keep the weights
        newest = next(reversed(self._inboxes.values()))
        newest.put(error)
        self._remove([request_id for request_id, inbox in self._inboxes.items() if inbox is newest])

    def _step(self) -> None:
        try:
            outputs = self._engine.step().outputs
        except Exception as error:
            self._fail_newest_call(error)
            return
        by_inbox: dict[Inbox, list[Output]] = defaultdict(list)
        for output in outputs:
            if output.id in self._inboxes:
                by_inbox[self._inboxes[output.id]].append(output)
            if output.finish_reason:
                self._inboxes.pop(output.id, None)
        for inbox, own_outputs in by_inbox.items():
            inbox.put(own_outputs)
