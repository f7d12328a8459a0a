"""The tool calls of GLM from 4.5 on. Each is a bare name, and a pair of elements for each argument:

<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>

GLM-4.5 and 4.6 put the name and each element on a line of its own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Tool
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import element_calls
from nybble_server.text.dialects.argument_rules import ArgumentRules
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.dialects.hermes import CLOSER, OPENER
from nybble_server.text.grammars import GrammarBuilder

_KEY = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE = "<arg_value>"
_VALUE_END = "</arg_value>"
_NAME = re.compile(r"[^\s<]*")


class Glm47(Dialect):
    """A name and its elements between `<tool_call>` tags, with nothing between them."""

    name = "glm47"
    aliases: ClassVar[tuple[str, ...]] = ("glm45",)  # the template decides which layout is enforced
    opener = OPENER
    markers = (OPENER, CLOSER, _KEY, _KEY_END, _VALUE, _VALUE_END)
    end_tokens = ("<|user|>", "<|observation|>")
    example = f"{OPENER}the function's name{_KEY}key{_KEY_END}{_VALUE}value{_VALUE_END}{CLOSER}"
    _gap: ClassVar[str] = ""  # after the name and each element, and between calls

    def detect(self, template: TemplateTraits) -> bool:
        return OPENER in template.source and _KEY in template.source

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        yield from cursor.read_space()
        name = yield from cursor.read(_NAME)
        yield from cursor.read_space()
        has_key = yield from cursor.skip(_KEY)
        if not name or cursor.has_run_out or not (has_key or name in answer.tools):
            return
        if not has_key and (yield from cursor.peek()) not in ("", "<"):  # prose that mentions the tag and a tool
            return
        call = element_calls.ElementCall(cursor, answer, name)
        is_whole = True
        while has_key and is_whole:
            is_whole = yield from self._parse_argument(cursor, call)
            yield from cursor.read_space()
            has_key = yield from cursor.skip(_KEY)
        is_closed = yield from cursor.skip(CLOSER)
        if is_whole and (is_closed or (yield from cursor.is_at_natural_end())):
            call.finish()
        elif not is_closed:
            yield from cursor.skip_through([CLOSER])
        cursor.commit()

    def _parse_argument(self, cursor: TextCursor, call: element_calls.ElementCall) -> Waits[bool]:
        key: list[str] = []
        if (yield from cursor.copy_until([_KEY_END], key.append)) is None:
            return False
        yield from cursor.read_space()
        if not (yield from cursor.skip(_VALUE)):
            return False
        return (yield from call.parse_value("".join(key).strip(" \n"), [_VALUE_END]))

    def arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        rules = ArgumentRules(grammar, tool)

        def member(key: str, schema: Any) -> str:
            head = f"{grammar.exactly(_KEY)} {grammar.terminal_then(key, _KEY_END)}"
            value = element_calls.value_rule(rules, schema, _VALUE_END)
            return f"{head} {grammar.exactly(self._gap, _VALUE)} {value} {grammar.exactly(self._gap)}"

        return rules.arguments(lambda case: rules.members(case, member, key_stops="<"))

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        named = grammar.one_of([f"{grammar.exactly(name, self._gap)} {rule}" for name, rule in tools.items()])
        call = f"{named} {grammar.exactly(CLOSER)}"
        if not several:
            return call
        return f"{call} ({grammar.exactly(self._gap, OPENER)} {call})*"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        texts = []
        for call in calls:
            texts.append(OPENER + call.name)
            for key, value in call.arguments.items():
                texts += [f"{_KEY}{key}{_KEY_END}", f"{_VALUE}{element_calls.spell_value(value)}{_VALUE_END}"]
            texts.append(CLOSER)
        return self._gap.join(texts)


class Glm45(Glm47):
    """The same, with line breaks."""

    name = "glm45"
    aliases = ("glm47",)
    turn_start = "\n"
    _gap = "\n"

    def detect(self, template: TemplateTraits) -> bool:
        has_line_break = re.search(rf"{_KEY_END}(\n|\\n)", template.source) is not None
        return has_line_break and super().detect(template)

    def calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        return f"{grammar.exactly(self.turn_start)}? {super().calls_rule(grammar, tools, several=several)}"
