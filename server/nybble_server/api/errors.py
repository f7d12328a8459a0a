"""Maps every failure to an HTTP status and OpenAI's error shape."""

import copy

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from nybble_model.errors import NybbleError
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.request_builder import ContextOverflowError

HUNG_UP = 499  # nginx's code; nobody is there to read it
CONTEXT_OVERFLOW = "context_length_exceeded"  # OpenAI's code

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_MAX_MESSAGE_CHARS = 1000  # it may quote the request
_MAX_COMPLAINTS = 50


class ErrorDetail(TypedDict):
    """What went wrong. `param` names the field at fault."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    """An error in OpenAI's shape."""

    error: ErrorDetail


class ApiError(Exception):
    """A failure with its HTTP status. `code` may be logged. The message may not, since it can quote the request."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        if len(message) > _MAX_MESSAGE_CHARS:
            half = _MAX_MESSAGE_CHARS // 2
            message = f"{message[:half]} [...] {message[-half:]}"
        message = message.encode(errors="replace").decode()  # a template may have made half a surrogate pair
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after_s = retry_after_s
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: ErrorReply = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def __reduce__(self) -> tuple[object, ...]:
        return Exception.__new__, (type(self), *self.args), vars(self)

    def copy(self) -> "ApiError":
        """A copy to raise. The traceback of an error that is kept would keep the whole request, in a cycle."""
        return copy.copy(self)


def hung_up() -> ApiError:
    """The error that ends a request whose client has gone."""
    return ApiError(HUNG_UP, "The client hung up.", code="hung_up")


def as_api_error(error: Exception) -> ApiError:
    """The reply to any exception. One that we did not expect is a 500 that gives nothing away."""
    match error:
        case ApiError():
            return error
        case ContextOverflowError():
            return ApiError(400, str(error), param=error.param, code=CONTEXT_OVERFLOW)
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case NybbleError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}. See /v1/completions and /v1/chat/completions.")
        case ValidationError():
            return _invalid_body(error)
    return ApiError(500, "The server failed on this request. Its log has the details.")


def _invalid_body(error: ValidationError) -> ApiError:
    # Of a union's complaints, the one that got furthest into the value is the one that was meant.
    complaints = error.errors(include_input=False)[:_MAX_COMPLAINTS]
    deepest = max(complaints, key=lambda complaint: len(complaint["loc"]))
    path = deepest["loc"]
    param = str(path[0]) if path else None
    place = ""
    if len(path) > 1:
        last = path[-1]
        is_field_name = isinstance(last, str) and last.isidentifier() and last != "str"  # not an index or a type
        if is_field_name:
            place = f" at {last!r}"
    return ApiError(400, f"{param or 'The request body'} is not valid{place}: {deepest['msg']}.", param=param)
