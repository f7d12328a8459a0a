"""The parts from which a dialect writes the grammar of arguments that are not one JSON object.

What cannot be enforced is refused for a strict tool, and left out for any other.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from nybble_server.engine import json_schemas
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text import string_patterns
from nybble_server.text.conversation import Json, Tool
from nybble_server.text.grammars import GrammarBuilder, arguments_schema, check_size, literal, respell
from nybble_server.text.schema_cases import SchemaCases

# The grammar of one argument or property, from the terminal of its key and the schema of its value.
MemberRule = Callable[[str, Any], str]

# llguidance sees at once that nothing is outside this. For any text, it would search through all of a maxLength.
_ANY_BYTES = r"(~/[^\s\S]/)"
_WORD = r"([A-Za-z0-9_.$@\/-]|[^\x00-\x7f])+"
_ANY_KEY = f"/{_WORD}( {_WORD})*/"


def is_bare_key(key: str, stops: str) -> bool:
    """Whether a key is read back as it is, if it has no quotes and any of the characters `stops` ends it."""
    return bool(key) and key == key.strip() and key[0] not in "\"'" and not set(key) & set(stops)


class ArgumentRules:
    """Writes rules for the parts of one tool's schema. Those that take cases take those of `cases.of`."""

    def __init__(self, grammar: GrammarBuilder, tool: Tool) -> None:
        self.grammar = grammar
        self._tool = tool
        self._schema = arguments_schema(tool)
        check_size(json.dumps(self._schema))
        self.cases = SchemaCases(self._schema, self.skip)

    def skip(self, what: str) -> None:
        """Leave a part of the schema unenforced, unless the tool is strict."""
        if self._tool.strict:
            cause = f"The schema of the tool {self._tool.name} has {what}, which this model's calls cannot be held to."
            raise RequestError(cause, "Simplify the schema, or set strict to false.", "tools")

    def skip_others(self, case: Json, enforced: Collection[str]) -> None:
        """Skip each keyword of a case but these."""
        for keyword in sorted(case.keys() - {"type", *enforced}):
            self.skip(keyword)

    def arguments(self, members: Callable[[Json], str]) -> str:
        """All arguments, given the rule of an object's members."""
        objects = [case for case in self.cases.of(self._schema) if case["type"] == "object"]
        if not objects:
            self.skip("parameters that are no object")
        return self.grammar.one_of([members(case) for case in objects or [{"type": "object"}]])

    def members(self, case: Json, member: MemberRule, *, key_stops: str, separator: str = "") -> str:
        """An object's members in the schema's order. One that lists its properties gets others only if it says so."""
        self.skip_others(case, ("properties", "required", "additionalProperties"))
        properties = case.get("properties", {})
        required = dict.fromkeys(map(str, case.get("required", ())))
        unlisted = dict.fromkeys((key for key in required if key not in properties), case.get("additionalProperties"))
        listed = []  # each member's rule, and whether it is required
        for key, schema in (properties | unlisted).items():
            if not is_bare_key(key, key_stops):
                self.skip(f"a property named {key[:100]!r}")
            elif schema is not False or key in required:
                listed.append((member(literal(key), schema), key in required))
        others = case.get("additionalProperties", not properties)
        if others is False:
            return self._sequence(listed, None, separator)
        taken = " | ".join(map(literal, properties | unlisted))
        other_key = f"{_ANY_KEY} & ~({taken})" if taken else _ANY_KEY
        return self._sequence(listed, member(other_key, others), separator)

    def raw_text(self, case: Json, closer: str, *, not_first: str = "") -> str:
        """The terminal of a string that has no escapes, and so cannot hold `closer`.

        Unless it is a constant, it does not begin with one of the class of characters `not_first`.
        """
        if "const" in case:
            if closer in case["const"]:
                self.skip(f"a constant that holds {closer}")
            return literal(case["const"].replace(closer, ""))
        case = dict(case)
        respell(case)
        limits = [f"/(?s:.{{{case.get('minLength', 0)},{case.get('maxLength', '')}}})/"]
        if case.get("format") in string_patterns.FORMATS:
            limits.append(self._pattern(string_patterns.FORMATS[case["format"]]))
        elif "format" in case:
            self.skip(f"the format {case['format'][:100]}")
        if "pattern" in case:
            limits.append(self._pattern(string_patterns.whole_match(case["pattern"])))
        if not_first:
            limits.append(rf"~(/\s*[{not_first}]/ {_ANY_BYTES})")
        limits.append(f"~({_ANY_BYTES} {literal(closer)} {_ANY_BYTES})")
        return self.grammar.terminal(" & ".join(limits))

    def as_json(self, cases: list[Json]) -> str:
        """A value of any of these cases, written as JSON."""
        schema = _copy(cases[0] if len(cases) == 1 else {"anyOf": cases})
        names: dict[str, str] = {}  # by reference. The rule is a grammar of its own, and needs all that it refers to.
        definitions: Json = {}
        pending = [schema]
        while pending:
            for node in json_schemas.walk(pending.pop()):
                if "$ref" not in node:
                    continue
                reference = str(node["$ref"])
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    definitions[names[reference]] = _copy(self.cases.target(reference))
                    pending.append(definitions[names[reference]])
                node["$ref"] = f"#/$defs/{names[reference]}"
        return self.grammar.json_value(schema | {"$defs": definitions} if definitions else schema, self._tool)

    def _pattern(self, pattern: str) -> str:
        return self.grammar.pattern(pattern, self._tool)

    def _sequence(self, listed: list[tuple[str, bool]], other: str | None, separator: str) -> str:
        """The listed members, and then any number of `other`, with `separator` between each two."""
        define = self.grammar.define
        if not separator:
            rules = [rule if is_required else f"({rule})?" for rule, is_required in listed]
            return define(" ".join([*rules, f"({other})*" if other else '""']))
        # From the last member back: what may come from here on, at the object's start and after another member.
        comma = literal(separator)
        after_member = define(f"({comma} {other})*") if other else '""'
        at_start = define(f"({other} {after_member})?") if other else '""'
        for rule, is_required in reversed(listed):
            with_it = define(f"{rule} {after_member}")
            at_start = with_it if is_required else define(f"{with_it} | {at_start}")
            after_member = define(f"{comma} {with_it}" if is_required else f"{comma} {with_it} | {after_member}")
        return at_start


def _copy(schema: Any) -> Any:
    """A deep copy without the definitions, which are looked up in the whole schema."""
    copy = json.loads(json.dumps(schema))
    for node in json_schemas.walk(copy):
        for keyword in ("$defs", "definitions", "$id", "$schema"):
            node.pop(keyword, None)
    return copy
