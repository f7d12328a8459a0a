"""Splits an answer into reasoning, text and tool calls, as it arrives.

The parser decides nothing while it waits for text, so any split of the text gives the same result. What only looks
like a call stays text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nybble_server.text.answer_parts import AnswerBuilder, AnswerPart
from nybble_server.text.conversation import Json
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.base import Dialect
from nybble_server.text.reasoning import ReasoningTags


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerSyntax:
    """The markup that one answer may hold."""

    dialect: Dialect
    tools: Mapping[str, Json] = field(default_factory=dict)  # the schemas of the tools that it may call, by name
    max_calls: int | None = None  # later ones are dropped
    reasoning_tags: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt has opened the reasoning
    is_enforced: bool = False  # a grammar shapes all of the answer, so a tag in its text is part of a value

    @property
    def markers(self) -> list[str]:
        """The markup that the parser must see, even where the tokenizer has it as special tokens."""
        markers: list[str] = []
        if self.tools:
            markers += self.dialect.markers
        if self.reasoning_tags:
            markers += [self.reasoning_tags.opener, self.reasoning_tags.closer]
        return markers


class AnswerParser:
    """An incremental parser of one answer. It reads reasoning and text itself, and leaves calls to the dialect."""

    def __init__(self, syntax: AnswerSyntax) -> None:
        self._syntax = syntax
        self._is_plain = not syntax.markers
        self._cursor = TextCursor()
        self._answer = AnswerBuilder(syntax.tools, syntax.max_calls)
        self._steps: Waits[None] | None = None  # made on first use, since a generator cannot be pickled

    def feed(self, text: str, *, final: bool = False) -> list[AnswerPart]:
        """Take the next piece of text, and return the parts that are certain now."""
        if self._is_plain:
            return [AnswerPart("text", text)] if text else []
        self._cursor.add(text, final=final)
        if self._steps is None:
            self._steps = self._parse()
        next(self._steps, None)
        return self._answer.take_parts()

    def _parse(self) -> Waits[None]:
        syntax, answer = self._syntax, self._answer
        watched: list[str] = []
        if syntax.reasoning_tags:
            has_reasoned = yield from self._parse_reasoning(syntax.reasoning_tags)
            if has_reasoned and not syntax.is_enforced:  # a stray tag is then left out of the text
                watched += [syntax.reasoning_tags.opener, syntax.reasoning_tags.closer]
        if syntax.tools:
            yield from self._parse_leading_calls()
            if answer.num_calls or not syntax.is_enforced:
                watched.append(syntax.dialect.opener)
        while True:
            marker = yield from self._cursor.copy_until(watched, answer.add_text)
            if marker is None:
                break
            if marker == syntax.dialect.opener:
                yield from self._parse_calls(is_marked=True)
        answer.finish()

    def _parse_reasoning(self, tags: ReasoningTags) -> Waits[bool]:
        """Read the reasoning that the answer begins with, and say whether it has any."""
        cursor, answer = self._cursor, self._answer
        space = yield from cursor.read_space()
        has_opener = yield from cursor.skip(tags.opener)
        if not has_opener:
            if not self._syntax.starts_in_reasoning:
                answer.add_text(space)
                return False
            answer.add_reasoning(space)
        tag: str | None = tags.opener
        while tag == tags.opener:  # some models repeat it
            tag = yield from cursor.copy_until([tags.opener, tags.closer], answer.add_reasoning)
        if self._syntax.is_enforced:  # the grammar allows two newlines here, which are no part of the answer
            yield from cursor.skip("\n")
            yield from cursor.skip("\n")
        return True

    def _parse_leading_calls(self) -> Waits[None]:
        """Only at the start may a call come without its opener, or in place of an enforced answer."""
        cursor, dialect = self._cursor, self._syntax.dialect
        space = yield from cursor.read_space()
        self._answer.add_text(space)
        first_char = yield from cursor.peek()
        if first_char == dialect.unmarked_start:
            yield from self._parse_calls(is_marked=False)
        elif (yield from cursor.skip(dialect.opener)):
            yield from self._parse_calls(is_marked=True)

    def _parse_calls(self, *, is_marked: bool) -> Waits[None]:
        dialect = self._syntax.dialect
        self._cursor.begin_tentative(dialect.opener if is_marked else "")
        yield from dialect.parse(self._cursor, self._answer, is_marked=is_marked)
        self._answer.add_text(self._cursor.end_tentative())
