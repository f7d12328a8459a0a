"""Decodes a client's JSON, within limits."""

import json
from collections.abc import Callable
from typing import Any

from nybble_server.engine.sampling_params import RequestError

MAX_DEPTH = 64
MAX_CONTAINERS = 500_000


def read_json_object(
    data: bytes | bytearray, decode: Callable[[bytes | bytearray], Any] = json.loads
) -> dict[str, Any]:
    """Decode a JSON object that is so shallow that nothing after this has to fear deep recursion."""
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise RequestError(f"The request body opens more than {MAX_CONTAINERS} brackets.", "Send less at once.")
    try:
        value = decode(data)
    except (ValueError, RecursionError) as error:
        if "recursion" in str(error):
            raise _too_deep() from None
        raise RequestError(f"The request body is not valid JSON: {error}.", "Send a JSON object, in UTF-8.") from None
    if not isinstance(value, dict):
        raise RequestError("The request body is not a JSON object.", "Send one.")
    _check_depth(value)
    return value


def _check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, (dict, list))]
        if not next_level:
            return
        level = next_level
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"The request body is nested more than {MAX_DEPTH} deep.", "Flatten it.")
