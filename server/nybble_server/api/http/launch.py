"""Starts the two processes of a server, and stops them together."""

import errno
import multiprocessing
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_server.api.http.tls import create_tls_context
from nybble_server.config import EngineConfig, HttpConfig, LocatedModel
from nybble_server.engine_process import run_engine
from nybble_server.sockets import create_listener

_EXIT_TIMEOUT_S = 3
_SEND_TIMEOUT_S = 60


def serve(
    locate: Callable[[], LocatedModel],
    engine_config: EngineConfig,
    http_config: HttpConfig,
    locate_draft: Callable[[], Path] | None = None,
) -> None:
    """Serve until a signal comes. Both `locate` functions run in the engine's process, so they must be picklable."""
    tls = create_tls_context(http_config.tls)
    ours, theirs = socket.socketpair()
    with _listen(http_config.host, http_config.port) as listener, ours:
        arguments = theirs, locate, engine_config, locate_draft
        engine = multiprocessing.get_context("spawn").Process(target=run_engine, args=arguments)
        with theirs:
            engine.start()
        try:
            # Imported only now, so that the web stack loads while the engine imports torch.
            from nybble_server.api.http.uvicorn_server import run_http

            assert engine.pid is not None
            asked_to_stop = run_http(listener, ours, engine.pid, http_config, tls)
        finally:
            ours.close()
            engine.terminate()
            engine.join(_EXIT_TIMEOUT_S)
            engine.kill()
            engine.join()
    if asked_to_stop:
        return
    if engine.exitcode == -signal.SIGKILL:
        raise NybbleError(
            "The engine was killed, most likely by the OS for lack of memory.",
            "Lower --gpu-memory-utilization or --max-model-len, or use fewer bits.",
        )
    raise NybbleError(f"The engine ended with status {engine.exitcode}.", "Any lines above this one say why.")


def _listen(host: str, port: int) -> socket.socket:
    """Open the port. This comes before anything slow, so that a busy one is reported at once."""
    try:
        listener = create_listener(host, port, backlog=2048)
    except (OSError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise NybbleError(
                f"Port {port} on {host} is in use.", "Stop what uses it, or pass another --port."
            ) from None
        raise NybbleError(f"Cannot listen on {host}:{port}: {error}.", "Check --host and --port.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it, and end if their client takes nothing for so long
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SEND_TIMEOUT_S * 1000)
    return listener
