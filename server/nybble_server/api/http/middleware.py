"""What every request passes through: its id, the check of its key, and its line in the log.

This is plain ASGI, since Starlette's middleware class hides a client's hanging up from the routes.
"""

import hashlib
import hmac
import logging
import re
import time
import traceback
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols import messages

log = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[\w.:@/+-]{1,128}", re.ASCII)  # it goes into a header and the log
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass(slots=True)
class RequestRecord:
    """One request's entry in the log. It must hold nothing that the client wrote, other than its id."""

    request_id: str
    arrived_s: float
    send: Send  # the server's own, without the layers around it
    fields: dict[str, object] = field(default_factory=dict)

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope["nybble.record"]
        return record


def error_response(scope: Scope, error: ApiError) -> Response:
    if error.code:
        RequestRecord.of(scope).fields["error"] = error.code
    body = messages.error_body(error) if scope["path"].startswith("/v1/messages") else error.body
    closing = {"Connection": "close"} if error.code == "shutting_down" else {}  # the retry may reach another replica
    return JSONResponse(body, error.status, _HEADERS.get(error.status, {}) | closing)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None, paths: Collection[str], open_paths: Collection[str]) -> None:
        self._app, self._paths, self._open_paths = app, paths, open_paths
        self._key_digest = None if api_key is None else _digest(api_key.encode(errors="surrogateescape"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _SAFE_ID.fullmatch(given_id) else uuid.uuid4().hex
        record = scope["nybble.record"] = RequestRecord(request_id, time.monotonic(), send)
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]  # one for each SDK
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            if path in self._open_paths or self._has_key(headers):
                await self._app(scope, receive, send_with_id)
            else:
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or in x-api-key."
                refusal = error_response(scope, ApiError(401, message, code="invalid_api_key"))
                await refusal(scope, receive, send_with_id)
        except Exception as error:  # the client has its 500. The error's own words may quote the prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            fields: dict[str, object] = {"request_id": request_id}
            log.error("Traceback of a %s:\n%s", type(error).__name__, frames, extra={"fields": fields})
        if path not in self._open_paths and (scope["method"] == "POST" or status not in (200, 503)):  # not the probes
            fields = {"request_id": request_id, "path": path if path in self._paths else "unknown", "status": status}
            fields["seconds"] = round(time.monotonic() - record.arrived_s, 4)
            log.info("Request", extra={"fields": fields | record.fields})

    def _has_key(self, headers: Headers) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(_digest(key.encode("latin-1")), self._key_digest) for key in offered)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.strip()).digest()
