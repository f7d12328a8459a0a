"""Reads a request body that is too small to count against the memory budget."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from nybble_server.api.errors import ApiError, hung_up
from nybble_server.api.http.connections import BODY_TIMEOUT_S


async def read_small_body(
    request: Request, max_bytes: int, *, name: str = "request body", remedy: str = ""
) -> bytearray:
    """The whole body, or a 413 or a 408 that calls it `name`. `remedy` is for a body that is too large."""
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise ApiError(413, f"The {name} is larger than {max_bytes >> 10} KiB. {remedy}".rstrip())
    except TimeoutError:
        raise ApiError(408, f"The {name} did not arrive within {BODY_TIMEOUT_S:g} seconds.") from None
    except ClientDisconnect:
        raise hung_up() from None
    return body
