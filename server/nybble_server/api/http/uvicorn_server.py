"""Runs uvicorn beside the link to the engine."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
import time
from functools import partial
from types import FrameType

import uvicorn
import uvloop

from nybble_server.api.http.app import make_app
from nybble_server.api.http.connections import BoundedProtocol
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.tls_acceptor import TlsAcceptor, stop_reading
from nybble_server.config import HttpConfig
from nybble_server.process_watch import ProcessWatch

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1  # for the error events of a shutdown to reach their clients
_GIL_SWITCH_S = 0.001  # the event loop waits this long for each busy thread, after every system call


def uvicorn_config(state: ServerState) -> uvicorn.Config:
    """uvicorn's settings for one server."""
    return uvicorn.Config(
        make_app(state),
        log_config=None,
        access_log=False,
        lifespan="off",
        http=partial(BoundedProtocol, limits=state.connection_limits),  # type: ignore[arg-type]
        backlog=4096,  # more than the connections that we keep: a probe that finds it full retries only after a second
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=state.config.keep_alive_timeout_s,  # type: ignore[arg-type]
    )


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that keeps its port open while it drains after SIGTERM, so that probes are answered."""

    def __init__(self, state: ServerState, tls: ssl.SSLContext | None) -> None:
        super().__init__(uvicorn_config(state))
        self._state = state
        self._deadline_s: float | None = None
        self._has_logged_drain = False
        self._tls = tls
        self._accepting: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tls is None:
            await super().startup(sockets)
            return
        await super().startup([])
        limits = self._state.connection_limits
        make_protocol = partial(BoundedProtocol, self.config, self.server_state, self.lifespan.state, limits=limits)
        acceptor = TlsAcceptor(self._tls, make_protocol, limits, self.server_state.connections)
        for listener in sockets or ():
            listener.listen(self.config.backlog)
            self._accepting.append(asyncio.create_task(acceptor.run(listener)))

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
        for accepting in self._accepting:
            accepting.cancel()
            await asyncio.wait([accepting])
        closing = asyncio.create_task(super().shutdown(sockets))  # it waits for every client to read its answer
        earliest_s = time.monotonic() + _LAST_WORDS_S
        while not closing.done() and time.monotonic() < max(earliest_s, self._deadline_s or 0):
            await asyncio.wait([closing], timeout=0.1)
            for connection in self.server_state.connections:
                if self._tls and connection.transport.is_closing():
                    stop_reading(connection.transport)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def run_http(
    listener: socket.socket, link: socket.socket, engine_pid: int, config: HttpConfig, tls: ssl.SSLContext | None
) -> bool:
    """Serve on `listener`. Returns true if a signal ended it, and false if the engine did."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads gain nothing on one text, and a fork has none of them
    sys.setswitchinterval(_GIL_SWITCH_S)
    host = f"[{config.host}]" if ":" in config.host else config.host
    scheme = "http" if tls is None else "https"
    state = ServerState(config, f"{scheme}://{host}:{listener.getsockname()[1]}")
    server = _DrainingServer(state, tls)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)

    def stop_serving(_: object) -> None:
        server.should_exit = True

    async def main() -> None:
        following = asyncio.create_task(state.follow(link, ProcessWatch(engine_pid)))
        following.add_done_callback(stop_serving)
        await server.serve([listener])
        if following.done():
            following.result()

    try:
        uvloop.run(main())
    finally:
        if state.tracer is not None:
            state.tracer.close()
    return state.draining
