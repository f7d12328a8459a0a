"""Runs uvicorn beside the link to the engine."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
import uvloop

from nybble_server.api.routes import make_app
from nybble_server.api.service import Service
from nybble_server.config import HttpConfig

_DRAIN_TIMEOUT_S = 25  # inside the 30 seconds that Kubernetes allows by default
_KEEP_ALIVE_S = 75  # load tools keep idle connections for 60 seconds, and would race with an earlier close


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            make_app(service),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_TIMEOUT_S,
        )
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        super().handle_exit(sig, frame)


def run_http(listener: socket.socket, link: socket.socket, config: HttpConfig) -> bool:
    """True if a signal ended it, false if the engine did."""
    host = f"[{config.host}]" if ":" in config.host else config.host
    service = Service(config, f"http://{host}:{listener.getsockname()[1]}")
    server = _Server(service)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)  # uvicorn raises the signal again when done, and we exit 0

    async def main() -> None:
        following = asyncio.create_task(service.follow(link))
        following.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([listener])
        if following.done():
            following.result()

    uvloop.run(main())
    return service.draining
