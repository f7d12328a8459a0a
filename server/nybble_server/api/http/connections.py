"""Bounds what a connection can hold before its request is whole: time, memory and a file descriptor.

uvicorn has no limit on any of them, and they are spent before a key is checked.
"""

import asyncio
import resource
from collections.abc import Callable
from typing import Any

from starlette.types import Scope
from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from nybble_server.api.http.memory_budget import MemoryBudget
from nybble_server.api.http.read_turns import HoldableFlow, ReadTurns

HEAD_TIMEOUT_S = 10.0
BODY_TIMEOUT_S = 60.0
_LAST_READ_S = 75  # that a client has to take a finished answer, however short the keep-alive time is
_BODY_GRACE_S = 2  # for the route's own 408
_MAX_HEAD_BYTES = 1 << 20
_MAX_URL_BYTES = 8 << 10
_MAX_HEADERS = 1000
_HEADER_BYTES = 128  # Python's objects for one header
_MAX_PIPELINED = 16
_LARGE_READ_BYTES = 16 << 10
_NUM_OWN_DESCRIPTORS = 96  # for files, the pipes of helper processes, and connections that are closing


def allow_connections(wanted: int) -> int:
    """Raise this process's limit of open files for so many connections, and return how many it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _NUM_OWN_DESCRIPTORS
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _NUM_OWN_DESCRIPTORS, allowed // 2)


def abort_connection(scope: Scope) -> None:
    """Close a request's connection at once, dropping what its client has not taken."""
    scope["nybble.abort"]()


class ConnectionLimits:
    """What the connections of one server share."""

    def __init__(self, max_connections: int, memory: MemoryBudget) -> None:
        self.max_connections = max_connections
        self.memory = memory
        self.read_turns = ReadTurns()
        # Those that wait for their client, the longest first, each with the function that aborts and removes it.
        self.stalled: dict[object, Callable[[], None]] = {}

    def abort_longest_stalled(self) -> None:
        """Make room for a new connection."""
        abort = next(iter(self.stalled.values()))
        abort()


class BoundedProtocol(HttpToolsProtocol):
    """An HTTP connection with deadlines and size limits. Past the most connections, the longest stalled gives way."""

    flow: HoldableFlow

    def __init__(self, *arguments: Any, limits: ConnectionLimits, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limits = limits
        self._running: RequestResponseCycle | None = None  # uvicorn's own `cycle` is the last that was pipelined
        self._awaited = "head"  # what the client is to send next: "head", "body", or "nothing" between requests
        self._num_requests = 0
        self._num_head_bytes = 0  # all but the body's own: chunk sizes and trailers count too
        self._num_new_body_bytes = 0
        self._num_pipelined_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timed: tuple[int, str] | None = None  # the request, and its part, that the timer is for

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = HoldableFlow(transport)
        self._claim = self._limits.memory.claim(self._abort)
        self._watch()
        if len(self.connections) > self._limits.max_connections:
            self._limits.abort_longest_stalled()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._limits.stalled.pop(self, None)
        self._claim.release()
        self._stop_timer()
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        if self._awaited == "nothing":
            self._awaited = "head"
            if self.cycle.response_complete:  # otherwise the earlier heads are still held
                self._num_head_bytes = 0
        self._num_new_body_bytes = 0
        super().data_received(data)
        if self.transport.is_closing():
            return
        self._num_head_bytes += len(data) - self._num_new_body_bytes
        self._num_pipelined_bytes = self._num_pipelined_bytes + len(data) if self.pipeline else 0
        if self._num_head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are larger than {_MAX_HEAD_BYTES >> 20} MiB.")
        elif len(data) >= _LARGE_READ_BYTES:
            self._limits.read_turns.wait(self.flow)
        self._watch()
        self._claim.resize(self._num_head_bytes + self._num_pipelined_bytes + _HEADER_BYTES * len(self.headers or ()))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    # The parser calls these. An exception in one makes uvicorn answer 400 and close the connection.

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        super().on_message_begin()
        self.scope["nybble.abort"] = self.transport.abort  # type: ignore[typeddict-unknown-key]
        self._awaited = "head"

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > _MAX_URL_BYTES:
            raise ValueError("too long a URL")

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > _MAX_HEADERS:
            raise ValueError("too many headers")

    def on_headers_complete(self) -> None:
        self._awaited = "body"
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_new_body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._awaited = "nothing"
        self._num_requests += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _watch(self) -> None:
        """Note whether the connection now waits for its client, and keep the deadline for that running."""
        if self not in self.connections:
            return
        running = self._running
        is_answering = running is not None and not running.more_body and not running.response_complete
        if is_answering and not self.flow.write_paused:
            self._limits.stalled.pop(self, None)
        else:
            self._limits.stalled[self] = self._abort
        if is_answering:
            self._stop_timer()
        elif self._timed != (self._num_requests, self._awaited):
            self._stop_timer()
            idle_s = max(self.timeout_keep_alive, _LAST_READ_S)  # uvicorn closes it gently after the first
            timeouts_s = {"head": HEAD_TIMEOUT_S, "body": BODY_TIMEOUT_S + _BODY_GRACE_S, "nothing": idle_s}
            self._timer = self.loop.call_later(timeouts_s[self._awaited], self._abort)
            self._timed = (self._num_requests, self._awaited)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._timed = None

    def _abort(self) -> None:
        self._limits.stalled.pop(self, None)
        self.connections.discard(self)
        self.transport.abort()
