"""What the dialects share that put all of a turn's calls in one section, with a pair of markers around each call:

opener [call_opener HEAD JSON after_arguments call_closer] between_calls [...] closer
"""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Json
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import Dialect
from nybble_server.text.grammars import GrammarBuilder

_WORD = re.compile(r"[^\s<`]*")


class SectionDialect(Dialect):
    """A section of calls. Each has a head, which names the function, and then its arguments in JSON."""

    closer: ClassVar[str]  # of the section
    call_opener: ClassVar[str]
    call_closer: ClassVar[str]
    after_arguments: ClassVar[str] = ""
    between_calls: ClassVar[str] = ""

    @abstractmethod
    def parse_head(self, cursor: TextCursor) -> Waits[str]:
        """Read all between a call's opener and its arguments. Returns the function's name, or "" if it is no head."""

    @abstractmethod
    def head_rule(self, grammar: GrammarBuilder, name: str) -> str:
        """The grammar of the head of a call of that function."""

    @abstractmethod
    def spell_head(self, name: str, index: int) -> str:
        """The head of a turn's call with that index."""

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        num_calls_before = answer.num_calls
        yield from cursor.read_space()
        while (yield from cursor.skip(self.call_opener)):
            name = yield from self.parse_head(cursor)
            if not name:
                return
            answer.begin_call(name)
            yield from cursor.read_space()
            yield from json_calls.parse_arguments(cursor, answer)
            cursor.commit()
            for ending in (self.after_arguments.strip(), self.call_closer):
                if ending and (yield from cursor.skip_ending([ending])):
                    cursor.commit()
            yield from cursor.read_space()
        if answer.num_calls > num_calls_before and (yield from cursor.skip_ending([self.closer])):
            cursor.commit()

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        named = grammar.one_of([f"{self.head_rule(grammar, name)} {arguments}" for name, arguments in tools.items()])
        call = f"{grammar.exactly(self.call_opener)} {named} {grammar.exactly(self.after_arguments, self.call_closer)}"
        calls = f"{call} ({grammar.exactly(self.between_calls)} {call})*" if several else call
        return f"{calls} {grammar.exactly(self.closer)}"

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        spelled = []
        for index, call in enumerate(calls):
            head = self.spell_head(call.name, index)
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            spelled.append(f"{self.call_opener}{head}{arguments}{self.after_arguments}{self.call_closer}")
        return f"{self.opener}{self.between_calls.join(spelled)}{self.closer}"

    def fit_variables(self, variables: Json) -> Json:
        """In DeepSeek's and Kimi's templates, the switch for reasoning is called `thinking`."""
        if "enable_thinking" not in variables:
            return variables
        return {"thinking": variables["enable_thinking"]} | variables


def read_word(cursor: TextCursor) -> Waits[str]:
    """Read any white space, and all up to the next white space or markup."""
    yield from cursor.read_space()
    return (yield from cursor.read(_WORD))


def read_word_through(cursor: TextCursor, marker: str) -> Waits[str]:
    """Read a word and the marker after it. Returns the word, or "" if the marker does not follow."""
    word = yield from read_word(cursor)
    yield from cursor.read_space()
    has_marker = yield from cursor.skip(marker)
    return word if has_marker else ""
