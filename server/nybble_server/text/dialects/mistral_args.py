"""The tool calls of Mistral's models from 2506 on. Each is a bare name and its arguments:

[TOOL_CALLS]weather[ARGS]{"city": "Bern"}[TOOL_CALLS]time[ARGS]{}
"""

import json
import re
from collections.abc import Mapping, Sequence

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.mistral_list import OPENER, MistralList
from nybble_server.text.grammars import GrammarBuilder

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"  # some models write an id of their own between the name and the arguments
_NAME = re.compile(r"[\w.:/-]*")


class MistralArgs(MistralList):
    """A name and a JSON object around `[ARGS]`. The parser's name and the call ids are those of the older syntax."""

    markers = (OPENER, _ARGS, _CALL_ID)
    example = "[TOOL_CALLS]the function's name[ARGS]{its arguments, in JSON}"

    def detect(self, template: TemplateTraits) -> bool:
        return OPENER in template.source and _ARGS in template.source

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        yield from cursor.read_space()
        if (yield from cursor.peek()) in ("[", "{"):  # the model has fallen back on the older syntax
            yield from super().parse(cursor, answer, is_marked=is_marked)
            return
        name = yield from cursor.read(_NAME)
        if (yield from cursor.skip(_CALL_ID)):
            yield from cursor.read(_NAME)
        if name and (yield from cursor.skip(_ARGS)):
            answer.begin_call(name)
            yield from cursor.read_space()
            yield from json_calls.parse_arguments(cursor, answer)
            cursor.commit()

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        alternatives = [f"{grammar.exactly(name, _ARGS)} {arguments}" for name, arguments in tools.items()]
        call = grammar.one_of(alternatives)
        if not several:
            return call
        return f"{call} ({grammar.exactly(OPENER)} {call})*"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        return "".join(f"{OPENER}{call.name}{_ARGS}{json.dumps(call.arguments, ensure_ascii=False)}" for call in calls)
