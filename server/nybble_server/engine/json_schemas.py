"""The JSON schemas inside a grammar, and what becomes of those that llguidance cannot enforce whole."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_NOTE = "x-nybble"  # a schema's first key. It says whose the schema is, and llguidance ignores it.
_DIRECTIVE = "%json "
_NOTED_TERMINAL = re.compile(rf"^(\w+): (/.*/) // {_NOTE} (\{{.*\}})$", re.MULTILINE)

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LIST_OF_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# llguidance has these only for some values, such as a pattern without a lookahead, and its `lenient` leaves them in.
_PARTLY_SUPPORTED = {
    "pattern": "string",
    "patternProperties": "object",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("$schema", "$id"), "null"),
}


class SchemaError(Exception):
    """A schema cannot be enforced. The message names its owner."""


def as_rule(schema: dict[str, Any], *, owner: str, is_strict: bool) -> str:
    """The Lark rule of a schema. `owner` names it in a refusal."""
    note = {"owner": owner, "is_strict": is_strict}
    return _DIRECTIVE + json.dumps({_NOTE: note} | schema | {_NOTE: note})


def as_terminal(regex: str, *, owner: str, is_strict: bool) -> str:
    """The rest of the line that defines a terminal as a schema's pattern, given in Lark's slashes."""
    return f"{regex} // {_NOTE} {json.dumps({'owner': owner, 'is_strict': is_strict})}"


def walk(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and all those inside it. A caller may change each before its children are read."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in list(schema.items()):
        children: Any = ()
        if isinstance(value, list) and keyword in _LIST_OF_SCHEMAS:
            children = value
        elif isinstance(value, dict) and keyword in _SCHEMAS_BY_NAME:
            children = value.values()
        elif keyword in _ONE_SCHEMA:
            children = [value]
        for child in children:
            yield from walk(child)


def relax(grammar: str, find_error: Callable[[str], str]) -> str:
    """The grammar without the keywords of its loose schemas that cannot be enforced.

    `find_error` compiles a grammar, and returns "" if it is valid. Raises SchemaError for a schema that still fails.
    """

    def error_of(schema: dict[str, Any]) -> str:
        return find_error(f"start: {_DIRECTIVE}{json.dumps(schema)}")

    def relax_terminal(line: re.Match[str]) -> str:
        error = find_error(f"start: {line[2]}")
        note = json.loads(line[3])
        if error and note["is_strict"]:
            raise SchemaError(f"a pattern in the schema of {note['owner']}: {_reason(error)}")
        return f"{line[1]}: /(?s:.*)/" if error else line[0]

    grammar = _NOTED_TERMINAL.sub(relax_terminal, grammar)
    start = f'{_DIRECTIVE}{{"{_NOTE}"'  # no string in a grammar holds this, since its quotes would be escaped
    pieces = grammar.split(start)
    for index, piece in enumerate(pieces[1:], start=1):
        text = start.removeprefix(_DIRECTIVE) + piece
        schema, end = json.JSONDecoder().raw_decode(text)
        note = schema[_NOTE]
        if not note["is_strict"] and error_of(schema):
            for node in walk(schema):
                _drop_unsupported(node, error_of)
        error = error_of(schema)
        if error:
            raise SchemaError(f"the schema of {note['owner']}: {_reason(error)}")
        pieces[index] = _DIRECTIVE + json.dumps(schema) + text[end:]
    return "".join(pieces)


def _drop_unsupported(node: dict[str, Any], error_of: Callable[[dict[str, Any]], str]) -> None:
    for keyword in node.keys() & _PARTLY_SUPPORTED.keys():
        value = node[keyword]
        if keyword == "patternProperties" and isinstance(value, dict):
            value = dict.fromkeys(value, True)  # their schemas have their own turn
        if error_of({"type": _PARTLY_SUPPORTED[keyword], keyword: value}):
            del node[keyword]
            if keyword == "patternProperties":  # or it would forbid the keys that the patterns allowed
                node.pop("additionalProperties", None)


def _reason(error: str) -> str:
    """llguidance's message on one line, without its place in the grammar and its quotation of that."""
    reason = error.partition("failed to compile JSON schema: ")[2] or error
    return " ".join(reason.partition(" 1 | start:")[0].split())
