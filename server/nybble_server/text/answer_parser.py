"""Splits an answer into reasoning, text and tool calls, as it arrives.

The parser is written as if it had the whole text, and yields wherever it must wait for more. It decides nothing
while it waits, so any split of the text gives the same result. What only looks like a call stays text.
"""

import json
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from nybble_server.text.conventions import CALL_ID, CallStyle, ReasoningTags
from nybble_server.text.cursor import TextCursor, Waits

PartKind = Literal["reasoning", "text", "call", "arguments"]

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:/-]*")


class AnswerPart(NamedTuple):
    """A "call" holds the function's name. The "arguments" that follow it are pieces of its JSON."""

    kind: PartKind
    text: str


class AnswerParser:
    def __init__(
        self,
        *,
        think: ReasoningTags | None = None,
        is_thinking: bool = False,  # the prompt has opened the reasoning
        is_exact: bool = False,  # a grammar shapes the answer, so a tag in its text is part of a value
        calls: CallStyle | None = None,
        names: Collection[str] = (),
        max_calls: int | None = None,  # later ones are dropped
    ) -> None:
        self._think, self._is_thinking, self._is_exact = think, is_thinking, is_exact
        self._calls, self._names, self._max_calls = calls, names, max_calls
        self._num_calls = 0
        self._space = ""  # held, since white space next to a call is only layout
        self._stray: list[str] = []
        self._parts: list[AnswerPart] = []
        self._cursor = TextCursor()
        self._steps = self._parse()

    def feed(self, text: str, *, final: bool = False) -> list[AnswerPart]:
        self._cursor.add(text, final=final)
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _parse(self) -> Waits[None]:
        cursor, style = self._cursor, self._calls
        if self._think:
            yield from self._reasoning(self._think)
        if style and (style.is_bare or self._is_exact):
            self._text((yield from cursor.read(_SPACE)))
            if style.is_bare and (yield from cursor.peek()) == "{":
                yield from self._call_group(style, "")
            elif self._is_exact and (yield from cursor.skip(style.marker)):
                yield from self._call_group(style, style.marker)
        watched = [style.marker] if style and (self._num_calls or not self._is_exact) else []
        while marker := (yield from cursor.copy_until(watched + self._stray, self._text)):
            if style and marker == style.marker:
                yield from self._call_group(style, marker)
        self._emit("text", "" if self._num_calls else self._space)

    def _reasoning(self, style: ReasoningTags) -> Waits[None]:
        space = yield from self._cursor.read(_SPACE)
        if not (yield from self._cursor.skip(style.opener)):
            if not self._is_thinking:
                return self._text(space)
            self._emit("reasoning", space)
        tags = [style.opener, style.closer]
        while (yield from self._cursor.copy_until(tags, lambda text: self._emit("reasoning", text))) == style.opener:
            pass
        for _ in range(2 * self._is_exact):  # the grammar allows two newlines here, which are no part of the answer
            yield from self._cursor.skip("\n")
        self._stray = [] if self._is_exact else tags
        return None

    def _call_group(self, style: CallStyle, marker: str) -> Waits[None]:
        """What follows one marker: a call, or several with commas or semicolons between them."""
        cursor, num_before = self._cursor, self._num_calls
        cursor.taken = [marker]
        yield from cursor.read(_SPACE)
        if style.name_end and (yield from cursor.peek()) not in ("[", "{"):
            yield from self._named_call(style)
        else:
            is_list = yield from cursor.skip("[")
            while (yield from self._json_call(is_marked=bool(marker))):
                cursor.taken = []
                yield from cursor.read(_SPACE)
                if not ((yield from cursor.skip(",")) or (yield from cursor.skip(";"))):
                    break
            if self._num_calls > num_before:
                for ending in ("]" * is_list, style.closer):
                    yield from cursor.read(_SPACE)
                    if ending and (yield from cursor.skip(ending)):
                        cursor.taken = []
        unused, cursor.taken = cursor.taken or [], None
        self._text("".join(unused))

    def _named_call(self, style: CallStyle) -> Waits[None]:
        name = yield from self._cursor.read(_NAME)
        if (yield from self._cursor.skip(CALL_ID)):
            yield from self._cursor.read(_NAME)
        if name and (yield from self._cursor.skip(style.name_end)):
            self._begin_call(name)
            yield from self._cursor.read(_SPACE)
            if not (yield from self._stream_arguments()):
                self._arguments("{}")

    def _json_call(self, *, is_marked: bool) -> Waits[bool]:
        """Arguments are streamed once the name is known. Without a marker, only a known name makes a call."""
        cursor, name, early, has_arguments = self._cursor, None, "", False
        yield from cursor.read(_SPACE)
        separator = "{"
        while (yield from cursor.skip(separator)):
            separator = ","
            yield from cursor.read(_SPACE)
            key = _string((yield from cursor.read_json()))
            yield from cursor.read(_SPACE)
            if key is None or not (yield from cursor.skip(":")):
                break
            yield from cursor.read(_SPACE)
            is_arguments = key in ("arguments", "parameters") and not has_arguments
            if is_arguments and name and not early:
                if not is_marked:
                    self._begin_call(name)
                has_arguments = True
                if not (yield from self._stream_arguments()):
                    self._arguments("{}")
            elif key == "name" and name is None:
                name = _string((yield from cursor.read_json()))
                if not name or not (is_marked or name in self._names):
                    return False
                if is_marked or early:
                    self._begin_call(name)
                    self._arguments(early)
                    has_arguments = bool(early)
            elif is_arguments:
                early = _as_arguments((yield from cursor.read_json()))
            elif is_marked or name or key == "type":
                yield from cursor.read_json()
            else:
                return False  # ordinary JSON, which need not be held back any longer
            yield from cursor.read(_SPACE)
        if not name or not (is_marked or has_arguments):
            return False
        if not has_arguments:
            self._arguments("{}")
        yield from cursor.skip("}")
        return True

    def _stream_arguments(self) -> Waits[bool]:
        if (yield from self._cursor.peek()) in ("{", "["):
            yield from self._cursor.copy_json(self._arguments)
            return True
        self._arguments(text := _as_arguments((yield from self._cursor.read_json())))
        return bool(text)

    def _begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._space, self._cursor.taken = "", None
        if self._is_wanted:
            self._emit("call", name)

    def _arguments(self, text: str) -> None:
        if self._is_wanted:
            self._emit("arguments", text)

    @property
    def _is_wanted(self) -> bool:
        return self._max_calls is None or self._num_calls <= self._max_calls

    def _text(self, text: str) -> None:
        if self._calls:
            text = self._space + text
            text, self._space = (kept := text.rstrip()), text[len(kept) :]
        self._emit("text", text)

    def _emit(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        self._parts.append(AnswerPart(kind, text))


def _string(source: str) -> str | None:
    """The value of a JSON string, if that is what `source` is and it can be sent on."""
    try:
        return json.loads(source, strict=False).encode().decode() if source.startswith('"') else None
    except ValueError:  # half a surrogate pair is one, too
        return None


def _as_arguments(source: str) -> str:
    """Some models quote their arguments, as OpenAI's API does, or write null for none."""
    return "" if source == "null" else source if (inner := _string(source)) is None else inner
