"""Splits an answer into reasoning, text and tool calls, as it arrives.

The parser decides nothing while it waits for text, so any split of the text gives the same result. What only looks
like a call stays text.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from nybble_server.text import stray_calls
from nybble_server.text.answer_parts import AnswerBuilder, AnswerPart
from nybble_server.text.conversation import Json
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.base import Dialect, FramedDialect
from nybble_server.text.reasoning import ReasoningTags


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerSyntax:
    """The markup that one answer may hold."""

    dialect: Dialect
    tools: Mapping[str, Json] = field(default_factory=dict)  # the schemas of the tools that it may call, by name
    strict_tools: Collection[str] = ()  # only a call that the grammar has seen counts for these
    custom_tools: Collection[str] = ()
    max_calls: int | None = None  # later ones are dropped
    reasoning_tags: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt has opened the reasoning
    is_enforced: bool = False  # a grammar shapes all of the answer, so a tag in its text is part of a value

    @property
    def markers(self) -> list[str]:
        """The markup that the parser must see, even where the tokenizer has it as special tokens."""
        markers: list[str] = []
        if self.tools or isinstance(self.dialect, FramedDialect):
            markers += self.dialect.markers
        if self.reasoning_tags:
            markers += self.reasoning_tags.markers
        return markers


class AnswerParser:
    """An incremental parser of one answer. It reads reasoning and text itself, and leaves calls to the dialect."""

    def __init__(self, syntax: AnswerSyntax) -> None:
        self._syntax = syntax
        self._is_plain = not syntax.markers
        self._cursor = TextCursor()
        self._answer = AnswerBuilder(syntax.tools, syntax.max_calls, syntax.custom_tools)
        self._steps: Waits[None] | None = None  # made on first use, since a generator cannot be pickled

    def feed(self, text: str, *, final: bool = False, is_cut: bool = False) -> list[AnswerPart]:
        """Take the next piece of text, and return the parts that are certain now.

        `is_cut` says of a `final` piece that the tokens ran out. Markup that it leaves unfinished is then dropped.
        """
        if self._is_plain:
            return [AnswerPart("text", text)] if text else []
        self._cursor.add(text, final=final, is_cut=is_cut)
        if self._steps is None:
            self._steps = self._parse()
        next(self._steps, None)
        return self._answer.take_parts()

    def _parse(self) -> Waits[None]:
        syntax, answer = self._syntax, self._answer
        if isinstance(syntax.dialect, FramedDialect):
            yield from syntax.dialect.parse_answer(
                self._cursor, answer, splits_reasoning=syntax.reasoning_tags is not None, is_enforced=syntax.is_enforced
            )
            answer.finish()
            return
        watched: list[str] = []
        if syntax.reasoning_tags:
            has_reasoned = yield from self._parse_reasoning(syntax.reasoning_tags)
            are_markup = has_reasoned or syntax.reasoning_tags.is_channel
            if are_markup and not syntax.is_enforced:  # a stray tag is then left out of the text
                watched += [syntax.reasoning_tags.opener, syntax.reasoning_tags.closer]
        if syntax.tools:
            yield from self._parse_leading_calls()
            if answer.num_calls or not syntax.is_enforced:
                watched.append(syntax.dialect.opener)
            if not syntax.is_enforced:
                watched += [*stray_calls.OPENING_TAGS, "\n"]
        while True:
            closers = stray_calls.CLOSING_TAGS if answer.num_calls else []  # after a call, they are never text
            marker = yield from self._cursor.copy_until(watched + closers, answer.add_text)
            if marker is None:
                break
            if marker == syntax.dialect.opener:
                yield from self._parse_calls(is_marked=True)
            elif marker in stray_calls.OPENING_TAGS:
                yield from self._parse_stray_calls(tag=marker)
            elif marker == "\n":
                answer.add_text(marker)
                yield from self._parse_line_of_calls()
        answer.finish()

    def _parse_reasoning(self, tags: ReasoningTags) -> Waits[bool]:
        """Read the reasoning that the answer begins with, and say whether it has any."""
        cursor, answer = self._cursor, self._answer
        space = yield from cursor.read_space()
        has_opener = yield from cursor.skip(tags.opener)
        if not has_opener and cursor.is_cut_within(tags.opener):
            has_opener = yield from cursor.skip_ending([tags.opener])
        if not has_opener:
            if not self._syntax.starts_in_reasoning:
                answer.add_text(space)
                return False
            answer.add_reasoning(space)
        pieces = []

        def add_reasoning(text: str) -> None:
            pieces.append(text)
            answer.add_reasoning(text)

        tag: str | None = tags.opener
        while tag == tags.opener:  # some models repeat it
            tag = yield from cursor.copy_until([tags.opener, tags.closer], add_reasoning)
        if tag is None and not cursor.has_run_out:
            self._recover_calls("".join(pieces))
        if self._syntax.is_enforced:  # the grammar allows two newlines here, which are no part of the answer
            yield from cursor.skip("\n")
            yield from cursor.skip("\n")
        return True

    def _recover_calls(self, reasoning: str) -> None:
        """Find the calls that end the answer of a model that forgot to close its reasoning."""
        syntax = self._syntax
        start = reasoning.find(syntax.dialect.opener)
        if start < 0 or not syntax.tools:
            return
        parts = AnswerParser(AnswerSyntax(dialect=syntax.dialect, tools=syntax.tools)).feed(
            reasoning[start:], final=True
        )
        last_text = max((index for index, part in enumerate(parts) if part.kind == "text"), default=-1)
        calls = parts[last_text + 1 :]
        if all(self._may_stray(part.text) for part in calls if part.kind == "call"):
            for kind, text in calls:
                if kind == "call":
                    self._answer.begin_call(text)
                else:
                    self._answer.add_arguments(text)

    def _parse_leading_calls(self) -> Waits[None]:
        """At the start a call may come without its opener, or in place of an enforced answer."""
        cursor, dialect = self._cursor, self._syntax.dialect
        space = yield from cursor.read_space()
        self._answer.add_text(space)
        first_char = yield from cursor.peek()
        if first_char == dialect.unmarked_start:
            yield from self._parse_calls(is_marked=False)
        elif (yield from cursor.skip(dialect.opener)):
            yield from self._parse_calls(is_marked=True)
        elif cursor.is_cut_within(dialect.opener):
            yield from cursor.skip_ending([dialect.opener])
        elif first_char in stray_calls.FIRST_CHARS and not self._syntax.is_enforced:
            yield from self._parse_stray_calls()

    def _parse_line_of_calls(self) -> Waits[None]:
        """After text, calls without any tag count only if they begin a line and end the answer."""
        cursor, opener = self._cursor, self._syntax.dialect.opener
        space = yield from cursor.read_space()
        self._answer.add_text(space)
        if (yield from cursor.skip(opener)):
            yield from self._parse_calls(is_marked=True)
        elif (yield from cursor.peek()) in stray_calls.FIRST_CHARS and not cursor.is_cut_within(opener):
            yield from self._parse_stray_calls(must_end=True)

    def _parse_calls(self, *, is_marked: bool, wrapper: str | None = None) -> Waits[None]:
        cursor, dialect = self._cursor, self._syntax.dialect
        num_calls_before = self._answer.num_calls
        cursor.begin_tentative(wrapper or (dialect.opener if is_marked else ""))
        yield from dialect.parse(cursor, self._answer, is_marked=is_marked)
        is_markup = is_marked or self._answer.num_calls > num_calls_before
        for marker in dialect.markers:
            if is_markup and cursor.is_cut_within(marker):
                yield from cursor.skip_ending([marker])
        self._end_tentative(is_markup=is_markup)

    def _parse_stray_calls(self, *, tag: str = "", must_end: bool = False) -> Waits[None]:
        cursor = self._cursor
        cursor.begin_tentative(tag)
        yield from cursor.read_space()
        if tag and (yield from cursor.skip(self._syntax.dialect.opener)):  # the tag is only a wrapper around the opener
            yield from self._parse_calls(is_marked=True, wrapper=cursor.end_tentative())
            return
        calls = yield from stray_calls.parse_stray_calls(cursor, self._syntax.tools)
        if calls and must_end:
            yield from cursor.read_space()
            if (yield from cursor.peek()) or cursor.has_run_out:
                calls = []
        if calls and all(self._may_stray(call.name) for call in calls):
            cursor.commit()
            for call in calls:
                self._answer.begin_call(call.name)
                self._answer.add_arguments(call.arguments)
        self._end_tentative(is_markup=bool(tag))

    def _may_stray(self, name: str) -> bool:
        return name in self._syntax.tools and name not in self._syntax.strict_tools

    def _end_tentative(self, *, is_markup: bool) -> None:
        """What turned out to be no call is text, unless it was on its way to one when the tokens ran out."""
        text = self._cursor.end_tentative()
        if not (is_markup and self._cursor.has_run_out):
            self._answer.add_text(text)
