"""Decodes a client's JSON, within limits."""

from typing import Any

import pydantic_core

from nybble_server.engine.sampling_params import RequestError

MAX_DEPTH = 64
MAX_CONTAINERS = 500_000


def read_json(data: bytes | bytearray) -> Any:
    """Nothing after this has to fear deep recursion."""
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise RequestError(f"The request body opens more than {MAX_CONTAINERS} brackets.", "Send less at once.")
    too_deep = RequestError(f"The request body is nested more than {MAX_DEPTH} deep.", "Flatten it.")
    try:
        level = [value := pydantic_core.from_json(data)]
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise RequestError(f"The request body is not valid JSON: {error}.", "Send a JSON object, in UTF-8.") from None
    if not isinstance(value, dict):
        raise RequestError("The request body is not a JSON object.", "Send one.")
    for _ in range(MAX_DEPTH):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [child for children in inside for child in children if isinstance(child, (dict, list))]):
            return value
    raise too_deep
