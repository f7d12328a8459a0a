"""The tool calls of Llama 3. They begin the answer, or follow `<|python_tag|>`:

{"name": "weather", "parameters": {"city": "Bern"}}; {"name": "time", "parameters": {}}
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Message
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import hermes, json_calls
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.grammars import GrammarBuilder

_OPENER = "<|python_tag|>"
_SEPARATOR = "; "
_ARGUMENTS_KEY = "parameters"
_TEXT_THAT_IS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"


class Llama3Json(Dialect):
    """Bare JSON objects, with semicolons between them."""

    name = "llama3_json"
    opener = _OPENER
    markers = (_OPENER,)
    example = '{"name": "the function\'s name", "parameters": {its arguments, in JSON}}'
    unmarked_start = "{"

    def detect(self, template: TemplateTraits) -> bool:
        if hermes.OPENER in template.source:  # a fine-tune that kept Llama's headers, and learned another syntax
            return False
        has_llama_headers = "<|start_header_id|>" in template.source
        return _OPENER in template.source or (template.reads_tools and has_llama_headers)

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        return json_calls.parse_calls(cursor, answer, is_marked=is_marked)

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        call = json_calls.call_rule(grammar, tools, _ARGUMENTS_KEY)
        if not several:
            return call
        return f"{call} ({grammar.exactly(_SEPARATOR)} {call})*"

    def calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        return self.rule_after_opener(grammar, tools, several=several)

    def text_or_calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        calls = self.rule_after_opener(grammar, tools, several=several)
        return f"({grammar.free_text(_TEXT_THAT_IS_NO_OBJECT)} | {grammar.exactly(_OPENER)}? {calls})"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        return _SEPARATOR.join(json_calls.spell_call(call, _ARGUMENTS_KEY) for call in calls)

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Llama's templates take one call a turn."""
        turns = []
        for message in messages:
            turns.append(replace(message, tool_calls=message.tool_calls[:1]))
            turns += [Message(role=message.role, content="", tool_calls=[call]) for call in message.tool_calls[1:]]
        return turns
