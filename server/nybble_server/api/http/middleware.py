"""What every request passes through: its id, the check of its key or its origin, its span and its line in the log.

This is plain ASGI, since Starlette's middleware class hides a client's hanging up from the routes.
"""

import logging
import re
import time
import traceback
import uuid
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nybble_server.api.errors import ApiError
from nybble_server.api.http import markdown
from nybble_server.api.http.api_keys import load_keys
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.origins import OriginPolicy
from nybble_server.api.http.request_record import RequestRecord
from nybble_server.api.protocols import messages_reply

log = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[\w.:@/+-]{1,128}", re.ASCII)  # it goes into a header and the log
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_response(scope: Scope, error: ApiError) -> Response:
    """The reply to a failed request, in the shape of the API that was asked."""
    if error.code:
        RequestRecord.of(scope).fields["error"] = error.code
    body = messages_reply.error_body(error) if scope["path"].startswith("/v1/messages") else error.body
    headers = dict(_HEADERS.get(error.status, {}))
    if error.retry_after_s is not None:
        headers["Retry-After"] = str(error.retry_after_s)
    if error.code == "shutting_down":
        headers["Connection"] = "close"  # so that the retry may reach another replica
    return JSONResponse(body, error.status, headers)


class AuthMiddleware:
    """Gives each request an id, refuses it unless it may pass, and logs and traces it.

    A server with a key asks for that, except on `open_paths`. One without a key asks `origins`.
    """

    def __init__(
        self,
        app: ASGIApp,
        state: ServerState,
        *,
        origins: OriginPolicy,
        paths: Collection[str],
        open_paths: Collection[str],
    ) -> None:
        self._app = app
        self._state = state
        self._origins = origins
        self._paths = paths  # any other is a client's text, and stays out of the log
        self._open_paths = open_paths
        self._keys = load_keys(state.config)
        state.metrics.set_keys(self._keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":  # FastAPI routes only GET. uvicorn, which keeps its own scope, drops the body.
            scope = {**scope, "method": "GET"}
        bare_path = scope["path"].rstrip("/")
        if bare_path in self._paths or bare_path in self._open_paths:  # a trailing slash changes nothing
            scope = {**scope, "path": bare_path}
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _SAFE_ID.fullmatch(given_id) else uuid.uuid4().hex
        record = RequestRecord(request_id, time.monotonic(), send)
        scope["nybble.record"] = record
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]  # one for each SDK
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        is_open = scope["path"] in self._open_paths
        refusal = self._refusal(scope["path"], headers)
        try:
            app = self._app if refusal is None else error_response(scope, refusal)
            await app(scope, receive, send_with_id)
        except Exception as error:  # the client has its 500. The error's own words may quote the prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error(
                "Traceback of a %s:\n%s", type(error).__name__, frames, extra={"fields": {"request_id": request_id}}
            )
        if self._state.tracer is not None and scope["method"] == "POST":
            trace_id = self._state.tracer.record(record, scope["path"], status, headers)
            if trace_id is not None:
                record.fields["trace_id"] = trace_id
        is_polling = (scope["method"] != "POST" or scope["path"] == markdown.PATH) and status in (200, 503)
        if refusal or not (is_open or is_polling):
            self._log(record, scope["path"], status)

    def _log(self, record: RequestRecord, path: str, status: int) -> None:
        durations = {
            "seconds": time.monotonic() - record.arrived_s,
            "queue_seconds": record.latencies.queue_s,
            "first_token_seconds": record.latencies.first_token_s,
        }
        fields = {
            "request_id": record.request_id,
            "path": path if path in self._paths else "unknown",
            "status": status,
            **{name: round(seconds, 4) for name, seconds in durations.items() if seconds is not None},
            **record.fields,
        }
        log.info("Request", extra={"fields": fields})

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._keys is None:
            return self._origins.refusal(path, headers)
        fault = None if path in self._open_paths else self._keys.find_fault(headers)
        if fault is None:
            return None
        self._state.metrics.record_key_refusal(fault)
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or in x-api-key."
        return ApiError(401, message, code="invalid_api_key")
