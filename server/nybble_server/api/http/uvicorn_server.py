"""Runs uvicorn beside the link to the engine."""

import asyncio
import logging
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nybble_server.api.http.app import make_app
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.config import HttpConfig

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # load tools keep idle connections for 60 seconds, and would race with an earlier close
_MAX_HEAD_BYTES = 1 << 20
_LAST_WORDS_S = 1  # for the error events of a shutdown to reach their clients
_NUM_THREADS = 4  # they parse and tokenize; the default follows the node's cores, and not the container's


class _HeadLimitProtocol(HttpToolsProtocol):
    """Bounds a request's headers, which httptools would collect without end and before any key is checked."""

    _head_bytes: int | None = None  # None between the headers' end and the next request

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are larger than {_MAX_HEAD_BYTES >> 20} MiB.")


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that keeps its port open while it drains after SIGTERM, so that probes are answered."""

    def __init__(self, state: ServerState) -> None:
        config = uvicorn.Config(
            make_app(state),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=_HeadLimitProtocol,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._state = state
        self._deadline_s: float | None = None
        self._has_logged_drain = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._deadline_s is None:
            self._deadline_s = time.monotonic() + self._state.config.shutdown_timeout_s
        elif sig == signal.SIGINT:  # a second Ctrl-C does not wait
            self._deadline_s = 0
        self._state.draining = True

    async def on_tick(self, counter: int) -> bool:
        if self._deadline_s is not None:
            if not self._state.num_open or time.monotonic() >= self._deadline_s:
                return True
            if not self._has_logged_drain:
                self._has_logged_drain = True
                log.info("Shutting down once the open requests have finished (%d).", self._state.num_open)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._state.close()
        closing = asyncio.create_task(super().shutdown(sockets))  # it waits for every client to read its answer
        earliest_s = time.monotonic() + _LAST_WORDS_S
        while not closing.done() and time.monotonic() < max(earliest_s, self._deadline_s or 0):
            await asyncio.wait([closing], timeout=0.1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def run_http(listener: socket.socket, link: socket.socket, config: HttpConfig) -> bool:
    """Serve on `listener`. Returns true if a signal ended it, and false if the engine did."""
    host = f"[{config.host}]" if ":" in config.host else config.host
    state = ServerState(config, f"http://{host}:{listener.getsockname()[1]}")
    server = _DrainingServer(state)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)

    def stop_serving(_: object) -> None:
        server.should_exit = True

    async def main() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_NUM_THREADS))
        following = asyncio.create_task(state.follow(link))
        following.add_done_callback(stop_serving)
        await server.serve([listener])
        if following.done():
            following.result()

    uvloop.run(main())
    return state.draining
