"""The tool calls of Kimi K2. Between `<|tool_calls_section_begin|>` and `<|tool_calls_section_end|>`, each is:

<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Bern"}<|tool_call_end|>

Only the call's id names the function. Its number counts the calls of the whole conversation.
"""

import itertools
import re
from collections import defaultdict, deque
from dataclasses import replace

from nybble_server.text.conversation import Message
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.call_sections import SectionDialect, read_word_through
from nybble_server.text.grammars import GrammarBuilder, literal

_OPENER = "<|tool_calls_section_begin|>"
_CLOSER = "<|tool_calls_section_end|>"
_CALL_OPENER = "<|tool_call_begin|>"
_CALL_CLOSER = "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_NAMESPACE = "functions."
_NUMBER = re.compile(r":[0-9]+$")


class KimiK2(SectionDialect):
    """An id that holds the function's name, and then a JSON object."""

    name = "kimi_k2"
    opener = _OPENER
    closer = _CLOSER
    call_opener = _CALL_OPENER
    call_closer = _CALL_CLOSER
    markers = (_OPENER, _CLOSER, _CALL_OPENER, _CALL_CLOSER, _ARGUMENTS)
    example = (
        f"{_OPENER}{_CALL_OPENER}functions.its_name:0{_ARGUMENTS}{{its arguments, in JSON}}{_CALL_CLOSER}{_CLOSER}"
    )

    def detect(self, template: TemplateTraits) -> bool:
        return _OPENER in template.source

    def parse_head(self, cursor: TextCursor) -> Waits[str]:
        call_id = yield from read_word_through(cursor, _ARGUMENTS)
        return _NUMBER.sub("", call_id.removeprefix(_NAMESPACE))

    def head_rule(self, grammar: GrammarBuilder, name: str) -> str:
        return grammar.terminal_then(literal(f"{_NAMESPACE}{name}:") + " /[0-9]{1,5}/", _ARGUMENTS)

    def spell_head(self, name: str, index: int) -> str:
        return _call_id(name, index) + _ARGUMENTS

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Give calls and results the model's own kind of id. It would imitate any other, and name no tool."""
        numbers = itertools.count()
        unanswered: dict[str | None, deque[str]] = defaultdict(deque)  # by the client's id, which may repeat
        turns = []
        for message in messages:
            if message.tool_calls:
                unanswered.clear()
            calls = []
            for call in message.tool_calls:
                calls.append(replace(call, id=_call_id(call.name, next(numbers))))
                unanswered[call.id].append(calls[-1].id)
            result_id = message.tool_call_id
            if unanswered[result_id]:
                result_id = unanswered[result_id].popleft()
            turns.append(replace(message, tool_calls=calls, tool_call_id=result_id))
        return turns


def _call_id(name: str, number: int) -> str:
    return f"{_NAMESPACE}{name}:{number}"
