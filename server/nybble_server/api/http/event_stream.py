"""Streams a reply as server-sent events."""

from collections.abc import AsyncIterator, Callable

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from nybble_server.api.errors import ApiError
from nybble_server.api.http.engine_client import Generation
from nybble_server.api.http.middleware import RequestRecord
from nybble_server.api.protocols.reply import Reply


class ReplyStream(EventSourceResponse):
    """The response of a streamed request. `on_end` runs however it ends."""

    def __init__(self, reply: Reply, generation: Generation, on_end: Callable[[], None]) -> None:
        # No pings: load tools would time them as tokens.
        super().__init__(_events(reply, generation), headers={"Cache-Control": "no-cache"}, ping=0, sep="\n")
        del self.headers["Connection"]  # keep-alive, which would contradict a client that asked to close
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send_to_socket = RequestRecord.of(scope).send
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()

    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        """Override sse-starlette's send: no cancel scope, as we set no timeout, and no middleware for a token.

        A step leaves the CPU's caches cold, so every layer that a token passes takes time from the next step.
        """
        if message["type"] == "http.response.body":
            await self._send_to_socket(message)
        else:
            await send(message)


async def _events(reply: Reply, generation: Generation) -> AsyncIterator[bytes]:
    """Finished bytes, which sse-starlette sends as they are. Tokens that are waiting go out in one write."""
    opening = reply.opening()
    if opening:
        yield opening
    try:
        async for deltas in generation:
            yield b"".join(map(reply.events, deltas))
    except ApiError as error:
        yield reply.failing(error)
    else:
        yield reply.closing()
