"""The interface of a tool-call syntax."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Message
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.grammars import GrammarBuilder


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    """What a dialect is recognised by."""

    source: str  # of the chat template
    reads_tools: bool


class Dialect(ABC):
    """One syntax of tool calls: how to detect it, parse it, enforce it with a grammar and spell it."""

    name: ClassVar[str]  # for --tool-call-parser, as vLLM has it
    opener: ClassVar[str]  # the marker that calls begin with
    markers: ClassVar[tuple[str, ...]]  # all of its markup that a tokenizer may have as special tokens
    example: ClassVar[str]  # a call with placeholders, to show to a model whose template knows no tools
    unmarked_start: ClassVar[str | None] = None  # an answer that starts with this character may be a call too

    @abstractmethod
    def detect(self, template: TemplateTraits) -> bool:
        """Whether the chat template writes calls in this syntax."""

    @abstractmethod
    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        """Read the calls that follow one opener into `answer`, with their arguments as JSON.

        Call `cursor.commit()` after whatever belongs to a call. What was read since then goes back to being text.
        `is_marked` is false if the answer began with `unmarked_start` and not with the opener.
        """

    @abstractmethod
    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        """The grammar of all that follows the first opener: one call of `tools`, or with `several` one or more.

        `tools` holds the rule of each tool's arguments, by its name.
        """

    @abstractmethod
    def spell(self, calls: Sequence[EarlierCall]) -> str:
        """The text of these calls, as the model would write it."""

    def calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        """The grammar of an answer that is only calls."""
        return f"{grammar.exactly(self.opener)} {self.rule_after_opener(grammar, tools, several=several)}"

    def text_or_calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        """The grammar of any text, which calls may follow."""
        calls = self.rule_after_opener(grammar, tools, several=several)
        return f"({grammar.free_text()} | {grammar.text_through(self.opener)} {calls})"

    def new_call_id(self, prefix: str) -> str:
        """An id for a call that the model has made. `prefix` is the one that the client's API uses."""
        return prefix + secrets.token_hex(12)

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Rewrite a history that this syntax's templates would refuse."""
        return messages
