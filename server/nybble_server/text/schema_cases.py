"""Takes a JSON schema apart into cases: alternatives that have one type each, with no references or combinations.

A syntax of calls that is not JSON needs them to know what an unquoted value means, and to write its grammar.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from nybble_server.text.conversation import Json

_SCHEMA = (dict, bool)
_BOUNDS = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float))
# The keywords that limit each type, with what their values must be.
_KEYWORDS: dict[str, dict[str, Any]] = {
    "string": {"minLength": int, "maxLength": int, "pattern": str, "format": str},
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "boolean": {},
    "null": {},
    "array": {
        **dict.fromkeys(("items", "contains", "unevaluatedItems"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), int),
        "prefixItems": list,
        "uniqueItems": bool,
    },
    "object": {
        **dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), _SCHEMA),
        **dict.fromkeys(("properties", "patternProperties", "dependentRequired", "dependentSchemas"), dict),
        **dict.fromkeys(("minProperties", "maxProperties"), int),
        "dependencies": dict,
        "required": list,
    },
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_ANY_TYPE = [name for name in _KEYWORDS if name != "integer"]
_MAX_DEPTH = 32  # of references and combinations that lead straight to further ones
_STEPS_PER_CHAR = 8  # combinations can multiply, so the work is held in proportion to the schema's text
_MAX_STEPS = 100_000
_CHARS_PER_STEP = 32  # of a case that is made, and may be copied


class _TooComplex(Exception):
    """The schema refers to itself without end, or has too many cases."""


def type_of(value: Any) -> str:
    """JSON Schema's name for the type of a value."""
    return _TYPES.get(type(value), "null")


def has_room_for(case: Json, value: Any) -> bool:
    """Whether a value has the case's type, and is its constant if it has one."""
    is_number = case["type"] == "number" and type_of(value) == "integer"
    has_type = is_number or case["type"] == type_of(value)
    return bool(has_type and case.get("const", value) == value)


class SchemaCases:
    """Finds the cases of the schemas inside `root`. A case has a `type`, that type's keywords, and perhaps a `const`.

    `skip` is told of each part that the cases leave out, and may raise.
    """

    def __init__(self, root: Json, skip: Callable[[str], None] = lambda _: None) -> None:
        self._root = root
        self._skip = skip
        self._num_steps_left = min(1000 + _STEPS_PER_CHAR * len(json.dumps(root)), _MAX_STEPS)

    def of(self, schema: Any) -> list[Json]:
        """The cases of a schema. There is always one: where none can be found, any value will do."""
        try:
            cases = self._expand(schema, 0)
            if cases:
                return cases
            self._skip("a schema that no value matches")
        except _TooComplex:
            self._skip("so many references and combinations")
        return [{"type": name} for name in _ANY_TYPE]

    def target(self, reference: Any) -> Any:
        """The schema that a `$ref` points to."""
        node: Any = self._root if str(reference).partition("/")[0] == "#" else None
        for step in str(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        if isinstance(node, _SCHEMA):
            return node
        self._skip(f"the reference {str(reference)[:100]}")
        return {}

    def _expand(self, schema: Any, depth: int) -> list[Json]:
        if schema is False:
            return []
        if depth > _MAX_DEPTH:
            raise _TooComplex
        schema = schema if isinstance(schema, dict) else {}
        cases = self._own_cases(schema)
        self._spend(1 + len(cases))
        for keyword in sorted(schema.keys() & {"not", "if"}):
            self._skip(keyword)
        parts = [self.target(schema["$ref"])] if "$ref" in schema else []
        for part in parts + self._listed(schema, "allOf"):
            cases = self._intersect(cases, self._expand(part, depth + 1))
        for keyword in ("anyOf", "oneOf"):
            options = [self._expand(option, depth + 1) for option in self._listed(schema, keyword)]
            if keyword == "oneOf" and not self._are_disjoint(options):
                self._skip("a oneOf whose schemas may overlap")
            if options:
                cases = self._intersect(cases, list(itertools.chain.from_iterable(options)))
        return cases

    def _own_cases(self, schema: Json) -> list[Json]:
        """Those of a schema without its references and combinations."""
        stated = schema.get("type", _ANY_TYPE)
        names = stated if isinstance(stated, list) else [stated]
        if not all(isinstance(name, str) and name in _KEYWORDS for name in names):
            self._skip(f"the type {str(stated)[:100]}")
            names = _ANY_TYPE
        cases = [self._typed_case(schema, name) for name in dict.fromkeys(names)]
        values = [schema["const"]] if "const" in schema else self._listed(schema, "enum")
        if not values:
            return cases
        return self._intersect(cases, [{"type": type_of(value), "const": value} for value in values])

    def _typed_case(self, schema: Json, type_name: str) -> Json:
        case = {"type": type_name}
        for keyword, expected in _KEYWORDS[type_name].items():
            if keyword not in schema:
                continue
            value = schema[keyword]
            is_bad_count = expected is int and (type(value) is not int or not 0 <= value < 2**31)
            if is_bad_count or not isinstance(value, expected):
                self._skip(f"this value of {keyword}")
            elif keyword != "uniqueItems" or value:
                case[keyword] = value
        return case

    def _listed(self, schema: Json, keyword: str) -> list[Any]:
        value = schema.get(keyword, [])
        if isinstance(value, list):
            return value
        self._skip(f"this value of {keyword}")
        return []

    def _intersect(self, firsts: list[Json], seconds: list[Json]) -> list[Json]:
        pairs = [pair for pair in self._pairs(firsts, seconds) if _may_overlap(*pair)]
        return [self._merge(first, second) for first, second in pairs]

    def _merge(self, first: Json, second: Json) -> Json:
        merged = second | first
        for keyword in first.keys() & second.keys():
            ours, theirs = first[keyword], second[keyword]
            if ours == theirs:
                continue
            if keyword == "type":
                merged[keyword] = "integer"
            elif keyword == "required":
                merged[keyword] = ours + theirs
            elif keyword == "properties":
                shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
                merged[keyword] = ours | theirs | shared
            elif keyword.startswith(("min", "exclusiveMin")):
                merged[keyword] = max(ours, theirs)
            elif keyword.startswith(("max", "exclusiveMax")):
                merged[keyword] = min(ours, theirs)
            else:
                self._skip(f"two values of {keyword} at once")
        for case in (first, second):
            has_gained = merged.get("properties", {}).keys() != case.get("properties", {}).keys()
            if has_gained and case.get("additionalProperties", True) is not True:
                self._skip("additionalProperties in combined objects")
        self._spend(len(repr(merged)) // _CHARS_PER_STEP)
        return merged

    def _are_disjoint(self, options: list[list[Json]]) -> bool:
        """Whether no value can match two of them, by its type, its constant or a property with a constant."""
        for firsts, seconds in itertools.combinations(options, 2):
            for first, second in self._pairs(firsts, seconds):
                if _may_overlap(first, second) and not _have_other_tags(first, second):
                    return False
        return True

    def _pairs(self, firsts: list[Json], seconds: list[Json]) -> "itertools.product[tuple[Json, Json]]":
        self._spend(1 + len(firsts) * len(seconds))
        return itertools.product(firsts, seconds)

    def _spend(self, num_steps: int) -> None:
        self._num_steps_left -= num_steps
        if self._num_steps_left < 0:
            raise _TooComplex


def _may_overlap(first: Json, second: Json) -> bool:
    types = {first["type"], second["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return False
    if "const" in first:
        return has_room_for(second, first["const"])
    return "const" not in second or has_room_for(first, second["const"])


def _have_other_tags(first: Json, second: Json) -> bool:
    """Whether two objects are told apart by a required property's constant, as in a discriminated union."""
    for name in map(str, first.get("required", ())):
        match [case.get("properties", {}).get(name) for case in (first, second)]:
            case [{"const": ours} | {"enum": [ours]}, {"const": theirs} | {"enum": [theirs]}] if ours != theirs:
                return True
    return False
