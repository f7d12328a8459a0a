"""Streams a reply as server-sent events."""

import contextlib
from collections.abc import AsyncIterator, Callable

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from nybble_server.api.errors import ApiError
from nybble_server.api.http.engine_client import Generation
from nybble_server.api.http.memory_budget import Claim
from nybble_server.api.http.request_record import RequestRecord
from nybble_server.api.protocols.reply import GeneratedReply

KEEP_ALIVE_S = 15.0
_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip
_NUM_CHECKS = 15  # in that time, of whether the stream has been silent
_PIECE_BYTES = 64 << 10


class ReplyStream(EventSourceResponse):
    """The response of a streamed request. However it ends, `on_end` runs and `claim` is released."""

    def __init__(self, reply: GeneratedReply, generation: Generation, claim: Claim, on_end: Callable[[], None]) -> None:
        super().__init__(
            _events(reply, generation),
            headers={"Cache-Control": "no-cache"},
            sep="\n",
            ping=KEEP_ALIVE_S / _NUM_CHECKS,
            ping_message_factory=self._ping_if_silent,  # type: ignore[arg-type]
        )
        del self.headers["Connection"]  # keep-alive, which would contradict a client that asked to close
        self._claim = claim
        self._on_end = on_end
        self._has_written = False  # since the last check
        self._num_silent_checks = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send_to_socket = RequestRecord.of(scope).send
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._claim.release()
            self._on_end()
            self.ping_message_factory = None  # or a cycle would keep the request's memory until the next collection

    def _ping_if_silent(self) -> bytes:
        """A stream that is writing tokens gets no ping, which a script that reads every line as JSON would trip on."""
        self._num_silent_checks = 1 if self._has_written else self._num_silent_checks + 1
        self._has_written = False
        return _KEEP_ALIVE if self._num_silent_checks >= _NUM_CHECKS else b""

    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        """Override sse-starlette's send: no cancel scope, as we set no timeout, and no middleware for a token.

        A step leaves the CPU's caches cold, so every layer that a token passes takes time from the next step.
        """
        if message["type"] != "http.response.body":
            await send(message)
        elif message["body"] or not message["more_body"]:
            self._has_written = True
            await self._send_to_socket(message)


async def _events(reply: GeneratedReply, generation: Generation) -> AsyncIterator[bytes]:
    """Finished bytes, which sse-starlette sends as they are. Tokens that are waiting go out together."""
    if not generation.has_started:  # its opening waits, since load tools would time that as a token
        yield _KEEP_ALIVE
        with contextlib.suppress(ApiError):  # it is raised again below
            await generation.wait_for_start(None)
    yield reply.opening()
    try:
        async for deltas in generation:
            data = b""
            for delta in deltas:
                data += reply.events(delta)
                if len(data) >= _PIECE_BYTES:
                    yield data
                    data = b""
            yield data
    except ApiError as error:
        yield reply.failing(error)
    else:
        yield reply.closing()
