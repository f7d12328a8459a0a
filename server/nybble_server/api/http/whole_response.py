"""Sends an unstreamed reply, whose memory counts until the client has taken it."""

from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from nybble_server.api.http.connections import abort_connection
from nybble_server.api.http.memory_budget import Claim

_PIECE_BYTES = 64 << 10


class WholeResponse(Response):
    """A JSON response that is written as fast as it is read. It takes over `claim`, and releases it."""

    media_type = "application/json"

    def __init__(self, body: bytes, scope: Scope, claim: Claim) -> None:
        super().__init__(body)
        self._claim = claim
        claim.on_evicted = partial(abort_connection, scope)
        claim.resize(max(claim.nbytes, len(body)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            for start in range(0, len(self.body), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = self.body[start:end]
                await send({"type": "http.response.body", "body": piece, "more_body": end < len(self.body)})
        finally:
            self._claim.release()
