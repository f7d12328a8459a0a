"""Recovers calls that a model has written outside its dialect's markers, as small models do.

Such a call is bare JSON, or is in a code fence or another pair of tags. It counts only if it is whole and names a
known tool, so that ordinary JSON stays text.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from nybble_server.text.cursor import TextCursor, Waits

_TAG_NAMES = (
    "tool_response",
    "tool_calls",
    "tool_call",
    "tools",
    "tool",
    "function_call",
    "function_calls",
    "function",
)
OPENING_TAGS = [f"<{name}>" for name in _TAG_NAMES]
CLOSING_TAGS = [f"</{name}>" for name in _TAG_NAMES]
FIRST_CHARS = ("{", "[", "`")  # of a call that has no tag

_FENCE = "```"
_LANGUAGE = re.compile(r"\w*")
_FIRST_KEYS = ('"name"', '"arguments"', '"parameters"', '"type"', '"function"')


class StrayCall(NamedTuple):
    """A whole call. Its arguments are the text of a JSON object."""

    name: str
    arguments: str


def parse_stray_calls(cursor: TextCursor, tools: Collection[str]) -> Waits[list[StrayCall]]:
    """Read one call or several, with the markup around them. If there are none, all that was read is text."""
    yield from cursor.read_space()
    is_fenced = yield from cursor.skip(_FENCE)
    if is_fenced:
        yield from cursor.read(_LANGUAGE)
        yield from cursor.read_space()
    is_list = yield from cursor.skip("[")
    yield from cursor.read_space()
    calls = []
    while (yield from cursor.skip("{")):
        call = yield from _parse_rest_of_object(cursor, tools)
        if call is None:
            return []
        calls.append(call)
        yield from cursor.read_space()
        if (yield from cursor.skip(",")) or (yield from cursor.skip(";")):
            yield from cursor.read_space()
    if not calls:
        return []
    if is_list:
        yield from cursor.skip_ending(["]"])
    if is_fenced:
        yield from cursor.skip_ending([_FENCE])
    yield from cursor.skip_ending(CLOSING_TAGS)
    return calls


def _parse_rest_of_object(cursor: TextCursor, tools: Collection[str]) -> Waits[StrayCall | None]:
    """It gives up as soon as it can, because a stream is held back meanwhile."""
    yield from cursor.read_space()
    if (yield from cursor.peek()) != '"':
        return None
    key = yield from cursor.read_json()
    yield from cursor.read_space()
    if key not in _FIRST_KEYS or not (yield from cursor.skip(":")):
        return None
    yield from cursor.read_space()
    value = yield from cursor.read_json()
    if key == '"name"' and value.strip('"') not in tools:
        return None
    pieces = ["{", key, ":", value]
    yield from cursor.copy_rest_of_json(pieces.append)
    return _as_call(_decode("".join(pieces)), tools)


def _as_call(value: Any, tools: Collection[str]) -> StrayCall | None:
    match value:
        case {"function": dict(function)}:
            return _as_call(function, tools)
        case {"description": _}:  # the model repeats a tool's definition
            return None
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            if isinstance(arguments, str):
                arguments = _decode(arguments)
            if name in tools and isinstance(arguments, dict):
                return StrayCall(name, json.dumps(arguments, ensure_ascii=False))
    return None


def _decode(source: str) -> Any:
    """The value, or None unless it is JSON that can be sent on."""
    try:
        value = json.loads(source, strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # fails for half a surrogate pair
    except (ValueError, RecursionError):
        return None
    return value
