"""Maps every failure to OpenAI's error shape."""

from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from nybble_model.errors import NybbleError
from nybble_server.engine.params import RequestError


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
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
            return ApiError(400, f"{param or 'The request body'} is not valid: {detail['msg']}.", param=param)
    return ApiError(500, "The server failed on this request. Its log has the details.")
