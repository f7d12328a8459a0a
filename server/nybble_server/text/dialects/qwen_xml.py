"""The tool calls of Qwen3-Coder, and of Qwen from 3.5 on. Each tag and each value is on a line of its own:

<tool_call>
<function=weather>
<parameter=city>
Bern
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Tool
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import element_calls, json_calls
from nybble_server.text.dialects.argument_rules import ArgumentRules
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.dialects.hermes import CLOSER, OPENER
from nybble_server.text.grammars import GrammarBuilder

_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_NAME_STOPS = "<>\n"
_NAME = re.compile(f"[^{_NAME_STOPS}]*")


class QwenXml(Dialect):
    """A function's element, which holds one for each parameter, between `<tool_call>` tags."""

    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    opener = OPENER
    markers = (OPENER, CLOSER, _FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END)
    example = f"{OPENER}\n{_FUNCTION}its name>\n{_PARAMETER}key>\nvalue\n{_PARAMETER_END}\n{_FUNCTION_END}\n{CLOSER}"

    def detect(self, template: TemplateTraits) -> bool:
        return all(tag in template.source for tag in (OPENER, _FUNCTION, _PARAMETER))

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        yield from cursor.read_space()
        if not (yield from cursor.skip(_FUNCTION)):  # the model may have fallen back on the older syntax
            yield from json_calls.parse_calls(cursor, answer, is_marked=is_marked, closer=CLOSER)
            return
        name = yield from _read_name(cursor)
        if not name:
            return
        call = element_calls.ElementCall(cursor, answer, name)
        is_whole = True
        yield from cursor.read_space()
        while is_whole and (yield from cursor.skip(_PARAMETER)):
            key = yield from _read_name(cursor)
            yield from cursor.skip("\n")
            is_whole = bool(key) and (yield from call.parse_value(key, [f"\n{_PARAMETER_END}", _PARAMETER_END]))
            yield from cursor.read_space()
        is_closed = (yield from cursor.skip(_FUNCTION_END)) or (yield from cursor.skip(CLOSER))
        if is_whole and (is_closed or (yield from cursor.is_at_natural_end())):
            call.finish()
        elif not is_closed:
            yield from cursor.skip_through([CLOSER])
        cursor.commit()
        if (yield from cursor.skip_ending([CLOSER])):
            cursor.commit()

    def arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        rules = ArgumentRules(grammar, tool)
        newline = grammar.exactly("\n")

        def member(key: str, schema: Any) -> str:
            head = f"{grammar.exactly(_PARAMETER)} {grammar.terminal_then(key, '>')}"
            # Some of the templates write booleans as Python does, and others as JSON.
            value = element_calls.value_rule(rules, schema, _PARAMETER_END, lead="\n", is_pythonic=True)
            return f"{head} {newline} {value} {newline}"

        return rules.arguments(lambda case: rules.members(case, member, key_stops=_NAME_STOPS))

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        newline = grammar.exactly("\n")
        named = grammar.one_of([f"{grammar.exactly(name + '>')} {newline} {rule}" for name, rule in tools.items()])
        function = f"{grammar.exactly(_FUNCTION)} {named} {grammar.exactly(_FUNCTION_END)}"
        call = f"{newline} {function} {newline} {grammar.exactly(CLOSER)}"
        if not several:
            return call
        return f"{call} ({newline} {grammar.exactly(OPENER)} {call})*"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        lines = []
        for call in calls:
            lines += [OPENER, f"{_FUNCTION}{call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"{_PARAMETER}{key}>", element_calls.spell_value(value), _PARAMETER_END]
            lines += [_FUNCTION_END, CLOSER]
        return "\n".join(lines)


def _read_name(cursor: TextCursor) -> Waits[str]:
    """Read the rest of a tag, and return the name in it, or "" if the tag is not closed."""
    name = yield from cursor.read(_NAME)
    is_closed = yield from cursor.skip(">")
    return name.strip(" ") if is_closed else ""
