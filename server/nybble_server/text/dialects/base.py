"""The interface of a tool-call syntax."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall, Json, Message, Tool
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.grammars import GrammarBuilder, arguments_schema
from nybble_server.text.reasoning import ReasoningTags


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    """What a dialect is recognised by."""

    source: str  # of the chat template
    reads_tools: bool
    added_tokens: Collection[str]  # of the tokenizer


class Dialect(ABC):
    """One syntax of tool calls: how to detect it, parse it, enforce it with a grammar and spell it."""

    name: ClassVar[str]  # for --tool-call-parser, as vLLM has it
    aliases: ClassVar[tuple[str, ...]] = ()  # other names that choose it
    opener: ClassVar[str]  # the marker that calls begin with
    markers: ClassVar[tuple[str, ...]]  # all of its markup that a tokenizer may have as special tokens
    example: ClassVar[str]  # a call with placeholders, to show to a model whose template knows no tools
    unmarked_start: ClassVar[str | None] = None  # an answer that starts with this character may be a call too
    end_tokens: ClassVar[tuple[str, ...]] = ()  # they end a turn, even if the generation config leaves them out
    turn_start: ClassVar[str] = ""  # white space that the model writes before its reasoning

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

    def arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        """The grammar of a tool's arguments. By default they are a JSON object."""
        return grammar.json_value(arguments_schema(tool), tool)

    def text_rule(self, grammar: GrammarBuilder, text: str) -> str:
        """The grammar of an answer that is only text, which matches the rule `text`."""
        return text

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

    def fit_variables(self, variables: Json) -> Json:
        """Put the template's variables in the terms that this syntax's models know."""
        return variables


class FramedDialect(Dialect):
    """A syntax in which reasoning and text have markup too, so that it reads the whole of every answer."""

    reasoning_tags: ClassVar[ReasoningTags]  # the only ones that it goes with

    @abstractmethod
    def after_prompt(self, prompt: str, *, is_continued: bool) -> "FramedDialect":
        """The syntax of the answer to this prompt. `is_continued`: it goes on with the last message."""

    @property
    @abstractmethod
    def starts_in_text(self) -> bool:
        """Whether the prompt has opened the answer's text, so that no reasoning can come first."""

    @abstractmethod
    def parse_answer(
        self, cursor: TextCursor, answer: AnswerBuilder, *, splits_reasoning: bool, is_enforced: bool
    ) -> Waits[None]:
        """Read a whole answer. Without `splits_reasoning`, reasoning is text. `is_enforced`: a grammar shapes it."""
