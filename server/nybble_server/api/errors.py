"""Maps every failure to a status and OpenAI's error shape."""

from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from nybble_model.errors import NybbleError
from nybble_server.engine.sampling_params import RequestError

HUNG_UP = 499  # nginx's code; nobody is there to read it

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_MAX_MESSAGE_CHARS = 1000  # it may quote the request


class ApiError(Exception):
    """`code` may be logged. The message may not, since it can quote the request."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _MAX_MESSAGE_CHARS:
            message = f"{message[: _MAX_MESSAGE_CHARS // 2]} [...] {message[-_MAX_MESSAGE_CHARS // 2 :]}"
        message = message.encode(errors="replace").decode()  # a template may have made half a surrogate pair
        super().__init__(message)
        self.status, self.code = status, code
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case NybbleError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}. See /v1/completions and /v1/chat/completions.")
        case ValidationError():
            # Of a union's complaints, the one that got furthest into the value is the one that was meant.
            detail = max(error.errors(include_input=False)[:50], key=lambda detail: len(detail["loc"]))
            param = str(detail["loc"][0]) if detail["loc"] else None
            inner = detail["loc"][-1] if len(detail["loc"]) > 1 else None
            place = f" at {inner!r}" if isinstance(inner, str) and inner.isidentifier() and inner != "str" else ""
            return ApiError(400, f"{param or 'The request body'} is not valid{place}: {detail['msg']}.", param=param)
    return ApiError(500, "The server failed on this request. Its log has the details.")
