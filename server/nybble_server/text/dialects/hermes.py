"""The tool calls of Hermes and of Qwen up to 3. Each has its own pair of tags:

<tool_call>
{"name": "weather", "arguments": {"city": "Bern"}}
</tool_call>
"""

from collections.abc import Mapping, Sequence

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.grammars import GrammarBuilder

OPENER = "<tool_call>"
CLOSER = "</tool_call>"
_XML_ELEMENTS = ("<function=", "<arg_key>")  # other syntaxes borrow the tags, and fill them with these


class Hermes(Dialect):
    """A JSON object between `<tool_call>` tags."""

    name = "hermes"
    opener = OPENER
    markers = (OPENER, CLOSER)
    example = '<tool_call>\n{"name": "the function\'s name", "arguments": {its arguments, in JSON}}\n</tool_call>'

    def detect(self, template: TemplateTraits) -> bool:
        has_xml = any(element in template.source for element in _XML_ELEMENTS)
        return OPENER in template.source and not has_xml

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        return json_calls.parse_calls(cursor, answer, is_marked=is_marked, closer=CLOSER)

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        newline = grammar.exactly("\n")
        call = f"{newline} {json_calls.call_rule(grammar, tools)} {newline} {grammar.exactly(CLOSER)}"
        if not several:
            return call
        return f"{call} ({newline} {grammar.exactly(OPENER)} {call})*"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        return "\n".join(f"{OPENER}\n{json_calls.spell_call(call)}\n{CLOSER}" for call in calls)
