"""The tool calls of Mistral's models before 2506. All are in one JSON list:

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Bern"}}, {"name": "time", "arguments": {}}]
"""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Message
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.grammars import GrammarBuilder

OPENER = "[TOOL_CALLS]"
_ID_LENGTH = 9  # Mistral's templates refuse any other


class MistralList(Dialect):
    """A JSON list of objects after `[TOOL_CALLS]`."""

    name = "mistral"
    opener = OPENER
    markers: ClassVar[tuple[str, ...]] = (OPENER,)
    example = '[TOOL_CALLS][{"name": "the function\'s name", "arguments": {its arguments, in JSON}}]'

    def detect(self, template: TemplateTraits) -> bool:
        return OPENER in template.source

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        return json_calls.parse_calls(cursor, answer, is_marked=is_marked)

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        call = json_calls.call_rule(grammar, tools)
        calls = f"{call} ({grammar.exactly(', ')} {call})*" if several else call
        return f"{grammar.exactly('[')} {calls} {grammar.exactly(']')}"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        objects = ", ".join(json_calls.spell_call(call) for call in calls)
        return f"{OPENER}[{objects}]"

    def new_call_id(self, prefix: str) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Replace the call ids that other servers made."""
        turns = []
        for message in messages:
            calls = [replace(call, id=_valid_id(call.id)) for call in message.tool_calls]
            result_id = None if message.tool_call_id is None else _valid_id(message.tool_call_id)
            turns.append(replace(message, tool_calls=calls, tool_call_id=result_id))
        return turns


def _valid_id(call_id: str) -> str:
    if len(call_id) == _ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]
