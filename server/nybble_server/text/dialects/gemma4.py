"""The tool calls of Gemma 4. Keys are bare, and a string stands between two markers and has no escapes:

<|tool_call>call:weather{city:<|"|>Bern<|"|>,days:[1,2]}<tool_call|>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Json, Message, Tool
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import history
from nybble_server.text.dialects.argument_rules import ArgumentRules, is_bare_key
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.dialects.literal_calls import KEY_STOPS, LiteralReader, word_values
from nybble_server.text.grammars import GrammarBuilder

_OPENER = "<|tool_call>"
_CLOSER = "<tool_call|>"
_QUOTE = '<|"|>'
_CALL = "call:"
_NAME = re.compile(r"[^\s{<]*")


class Gemma4(Dialect):
    """A name and an object in Gemma's own notation, between two markers."""

    name = "gemma4"
    opener = _OPENER
    markers = (_OPENER, _CLOSER, _QUOTE)
    end_tokens = ("<turn|>", "<|tool_response>")
    example = f"{_OPENER}{_CALL}the function's name{{key:{_QUOTE}value{_QUOTE}}}{_CLOSER}"

    def detect(self, template: TemplateTraits) -> bool:
        return _OPENER in template.source

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        yield from cursor.read_space()
        name = (yield from cursor.read(_NAME)).removeprefix(_CALL)
        yield from cursor.read_space()
        if not name or not (yield from cursor.skip("{")):
            return
        answer.begin_call(name)
        is_whole = yield from LiteralReader(cursor, answer.add_arguments, _QUOTE).members(":", "}")
        if not is_whole:
            yield from cursor.skip_through([_CLOSER])
        cursor.commit()
        if is_whole and (yield from cursor.skip_ending([_CLOSER])):
            cursor.commit()

    def arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        return _ValueRules(ArgumentRules(grammar, tool)).arguments()

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        named = grammar.one_of([f"{grammar.exactly(_CALL + name)} {arguments}" for name, arguments in tools.items()])
        call = f"{named} {grammar.exactly(_CLOSER)}"
        if not several:
            return call
        return f"{call} ({grammar.exactly(_OPENER)} {call})*"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        return "".join(f"{_OPENER}{_CALL}{call.name}{_spell(call.arguments)}{_CLOSER}" for call in calls)

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Gemma's templates put the text of a turn with calls after the results, where it ends the model's turn."""
        turns = history.with_results(messages)
        last_request = max((index for index, (turn, _) in enumerate(turns) if turn.role == "user"), default=-1)
        fitted = []
        for index, (turn, results) in enumerate(turns):
            is_under_way = index > last_request and bool(results)
            fitted += [history.text_as_reasoning(turn) if is_under_way else turn, *results]
        return fitted


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, dict):
        keys = [key if is_bare_key(key, KEY_STOPS[":"]) else _spell(key) for key in value]
        members = [f"{key}:{_spell(item)}" for key, item in zip(keys, value.values(), strict=True)]
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    return json.dumps(value)


class _ValueRules:
    """The grammar of one tool's arguments in this notation, at every depth."""

    def __init__(self, rules: ArgumentRules) -> None:
        self._rules = rules
        self._grammar = rules.grammar
        self._names: dict[str, str] = {}  # of the rules, by the text of their schemas, which may refer to themselves
        self._undefined: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        rule = self._rules.arguments(self._object)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._grammar.define_declared(name, " | ".join(self._alternatives(schema)))
        return rule

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._grammar.declare()
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _alternatives(self, schema: Any) -> list[str]:
        grammar, rules = self._grammar, self._rules
        cases = rules.cases.of(schema)
        alternatives = [grammar.exactly(json.dumps(value)) for value in word_values(cases)]
        texts = [rules.raw_text(case, _QUOTE) for case in cases if case["type"] == "string"]
        if texts:
            alternatives.append(f"{grammar.exactly(_QUOTE)} {grammar.terminal_then(' | '.join(texts), _QUOTE)}")
        numbers = [case for case in cases if case["type"] in ("integer", "number")]
        if numbers:
            alternatives.append(rules.as_json(numbers))
        alternatives += [self._array(case) for case in cases if case["type"] == "array"]
        alternatives += [self._object(case) for case in cases if case["type"] == "object"]
        return alternatives

    def _object(self, case: Json) -> str:
        if "const" in case:
            properties = {key: {"const": value} for key, value in case["const"].items()}
            case = {"properties": properties, "required": list(properties), "additionalProperties": False}
        # The templates sort the properties, so the model writes them in that order.
        in_order = dict(sorted(case.get("properties", {}).items(), key=lambda item: item[0].lower()))
        members = self._rules.members(
            case | {"properties": in_order}, self._member, key_stops=KEY_STOPS[":"], separator=","
        )
        return f'"{{" {members} "}}"'

    def _member(self, key: str, schema: Any) -> str:
        return f"{self._grammar.terminal_then(key, ':')} {self._value(schema)}"

    def _array(self, case: Json) -> str:
        if "const" in case:
            items = [{"const": value} for value in case["const"]]
            case = {"prefixItems": items, "minItems": len(items), "items": False}
        self._rules.skip_others(case, ("items", "prefixItems", "minItems", "maxItems"))
        least, most = case.get("minItems", 0), case.get("maxItems")
        others = case.get("items", True)
        firsts = case.get("prefixItems", [])
        if others is False:
            most = len(firsts) if most is None else min(most, len(firsts))
        if most is not None and most < least:
            self._rules.skip("an array that no value matches")
            least = most
        firsts = (firsts or [others])[:most]
        rule = '""'
        if most is None or most > len(firsts):
            most_others = "" if most is None else most - len(firsts)
            rule = f'("," {self._value(others)}){{{max(least - len(firsts), 0)},{most_others}}}'
        for index in reversed(range(len(firsts))):
            comma = '","' if index else ""
            from_here = f"{comma} {self._value(firsts[index])} {rule}"
            rule = self._grammar.define(from_here if index < least else f"({from_here})?")
        return f'"[" {rule} "]"'
