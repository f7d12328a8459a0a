"""The tool calls of LFM2. All are in one list, in Python's syntax:

<|tool_call_start|>[weather(city="Bern", hourly=True), time()]<|tool_call_end|>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Tool
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.argument_rules import ArgumentRules, is_bare_key
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.dialects.literal_calls import KEY_STOPS, LiteralReader, word_values
from nybble_server.text.grammars import GrammarBuilder

_OPENER = "<|tool_call_start|>"
_CLOSER = "<|tool_call_end|>"
_NAME = re.compile(r"[^\s()\[\]{},<]*")


class Lfm2(Dialect):
    """A list of calls with keyword arguments, between two markers."""

    name = "lfm2"
    opener = _OPENER
    markers = (_OPENER, _CLOSER)
    example = f'{_OPENER}[the_function(key="value")]{_CLOSER}'

    def detect(self, template: TemplateTraits) -> bool:
        # Most of its templates write no calls, so only the tokenizer has the marker.
        return _OPENER in template.source or (template.reads_tools and _OPENER in template.added_tokens)

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        num_calls_before = answer.num_calls
        yield from cursor.read_space()
        yield from cursor.skip("[")
        yield from cursor.read_space()
        if (yield from cursor.peek()) == "{":  # these models write JSON if the system message asks for it
            yield from json_calls.parse_calls(cursor, answer, is_marked=is_marked)
        else:
            yield from self._parse_calls(cursor, answer)
        if answer.num_calls == num_calls_before:
            return
        for ending in ("]", _CLOSER):
            if (yield from cursor.skip_ending([ending])):
                cursor.commit()

    def _parse_calls(self, cursor: TextCursor, answer: AnswerBuilder) -> Waits[None]:
        while True:
            name = yield from cursor.read(_NAME)
            if not name or not (yield from cursor.skip("(")):
                return
            answer.begin_call(name)
            is_whole = yield from LiteralReader(cursor, answer.add_arguments).members("=", ")")
            if not is_whole:
                yield from cursor.skip_through([_CLOSER])
            cursor.commit()
            yield from cursor.read_space()
            if not is_whole or not (yield from cursor.skip(",")):
                return
            yield from cursor.read_space()

    def arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        rules = ArgumentRules(grammar, tool)

        def member(key: str, schema: Any) -> str:
            cases = rules.cases.of(schema)
            values = [grammar.exactly(str(value)) for value in word_values(cases)]
            others = [case for case in cases if case["type"] not in ("boolean", "null")]
            if others:
                values.append(rules.as_json(others))
            return f"{grammar.terminal_then(key, '=')} {grammar.one_of(values)}"

        return rules.arguments(lambda case: rules.members(case, member, key_stops=KEY_STOPS["="], separator=", "))

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        named = grammar.one_of([f"{grammar.exactly(name + '(')} {arguments}" for name, arguments in tools.items()])
        call = f"{named} {grammar.exactly(')')}"
        calls = f"{call} ({grammar.exactly(', ')} {call})*" if several else call
        return f"{grammar.exactly('[')} {calls} {grammar.exactly(']', _CLOSER)}"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        spelled = []
        for call in calls:
            arguments = ", ".join(_spell_argument(key, value) for key, value in call.arguments.items())
            spelled.append(f"{call.name}({arguments})")
        return f"{_OPENER}[{', '.join(spelled)}]{_CLOSER}"


def _spell_argument(key: str, value: Any) -> str:
    """Lists and objects hold JSON."""
    if not is_bare_key(key, KEY_STOPS["="]):
        key = json.dumps(key, ensure_ascii=False)
    is_word = value is None or isinstance(value, bool)
    return f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}"
