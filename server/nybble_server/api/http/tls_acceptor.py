"""Accepts TLS connections within the limits of `connections.py`.

An event loop's own TLS server tells the protocol of a connection only after the handshake. Clients that never finish
one would hold file descriptors that nothing counts.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Sized
from functools import partial

from nybble_server.api.http.connections import HEAD_TIMEOUT_S, ConnectionLimits

_ACCEPT_RETRY_S = 0.1


class TlsAcceptor:
    """Shakes hands with each client of a listening socket, and then hands its connection to a new protocol.

    A handshake counts as a stalled connection, so it gives way when there are too many. `connections` are the others.
    """

    def __init__(
        self,
        context: ssl.SSLContext,
        make_protocol: Callable[[], asyncio.Protocol],
        limits: ConnectionLimits,
        connections: Sized,
    ) -> None:
        self._context = context
        self._make_protocol = make_protocol
        self._limits = limits
        self._connections = connections
        self._handshakes: set[asyncio.Task[None]] = set()

    async def run(self, listener: socket.socket) -> None:
        """Accept connections until cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        try:
            while True:
                try:
                    client, _ = await loop.sock_accept(listener)
                except OSError:  # the client has gone already, or descriptors are short for a moment
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                    continue
                self._begin(client)
                await asyncio.sleep(0)  # with a full backlog, accepting need never wait
        finally:
            for handshake in self._handshakes:
                handshake.cancel()

    def _begin(self, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handshake = asyncio.create_task(self._shake_hands(client))
        handshake.add_done_callback(self._forget)
        self._handshakes.add(handshake)
        self._limits.stalled[handshake] = partial(self._abort, handshake)
        if len(self._connections) + len(self._handshakes) > self._limits.max_connections:
            self._limits.abort_longest_stalled()

    async def _shake_hands(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # no TLS, a refused certificate or a timeout: the loop has closed it
            await asyncio.get_running_loop().connect_accepted_socket(
                self._make_protocol, client, ssl=self._context, ssl_handshake_timeout=HEAD_TIMEOUT_S
            )

    def _abort(self, handshake: asyncio.Task[None]) -> None:
        self._forget(handshake)
        asyncio.get_running_loop().call_soon(handshake.cancel)  # once it has started, and so will close its socket

    def _forget(self, handshake: asyncio.Task[None]) -> None:
        self._handshakes.discard(handshake)
        self._limits.stalled.pop(handshake, None)


def stop_reading(transport: asyncio.BaseTransport) -> None:
    """Let a closing TLS connection end once it has sent everything.

    It would otherwise wait for the client's own goodbye, which a pool of idle connections never sends.
    """
    wrapped = transport.get_extra_info("socket")
    if wrapped is not None:
        with contextlib.suppress(OSError), socket.fromfd(wrapped.fileno(), wrapped.family, wrapped.type) as duplicate:
            duplicate.shutdown(socket.SHUT_RD)
