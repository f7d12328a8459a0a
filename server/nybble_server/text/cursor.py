"""Reads text that is still arriving.

Each reading method is a generator that yields while it waits for more text, and returns its result. A parser that
calls them with `yield from` reads as if it had the whole text, and gives the same result however the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from nybble_server.text.stop_strings import start_of_partial

T = TypeVar("T")
Waits = Generator[None, None, T]  # a step that may wait for text, and then returns a T
Sink = Callable[[str], object]  # takes text piece by piece, as soon as it is read

_SPACE = re.compile(r"\s*")
_JSON_SCALAR = re.compile(r"[\w.+-]*")
_UNTIL_QUOTE_OR_ESCAPE = re.compile(r'[^"\\]*')
_UNTIL_BRACKET_OR_TAG = re.compile(r'[^"{}\[\]<]*')


class TextCursor:
    """A position in a text that arrives in pieces."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._is_cut = False
        self._tentative: list[str] | None = None

    def add(self, text: str, *, final: bool, is_cut: bool = False) -> None:
        """Append the next piece. After a `final` one, no method waits. `is_cut`: the model had not finished."""
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_ended = final
        self._is_cut = is_cut

    @property
    def has_run_out(self) -> bool:
        """Whether all has been read of a text that was cut short."""
        return self._is_cut and self._position == len(self._text)

    def is_cut_within(self, word: str) -> bool:
        """Whether the text was cut short, and all that is left of it is the beginning of `word`."""
        rest = self._ahead(len(word))
        return self._is_cut and 0 < len(rest) < len(word) and word.startswith(rest)

    def begin_tentative(self, already_read: str) -> None:
        """Keep what is read from now on, because it may turn out to be ordinary text."""
        self._tentative = [already_read]

    def commit(self) -> None:
        """Drop what has been kept so far: it was part of a call."""
        self._tentative = []

    def end_tentative(self) -> str:
        """Stop keeping text, and return what was read since the last commit."""
        kept = self._tentative or []
        self._tentative = None
        return "".join(kept)

    def peek(self) -> Waits[str]:
        """The next character, or "" at the end. It is left unread."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._ahead(1)

    def read_char(self) -> Waits[str]:
        """Read the next character, or "" at the end."""
        yield from self.peek()
        return self._take(1)

    def is_at_natural_end(self) -> Waits[bool]:
        """Whether all has been read of a text that was not cut short."""
        return not (yield from self.peek()) and not self._is_cut

    def comes_next(self, word: str) -> Waits[bool]:
        """Whether `word` comes next. It is left unread."""
        while self._ahead(len(word)) != word:
            may_still_come = not self._has_ended and word.startswith(self._ahead(len(word)))
            if not may_still_come:
                return False
            yield
        return True

    def skip(self, word: str) -> Waits[bool]:
        """Read `word` if it comes next, and say whether it did."""
        if not (yield from self.comes_next(word)):
            return False
        self._take(len(word))
        return True

    def skip_through(self, markers: list[str]) -> Waits[str | None]:
        """Read all up to the first marker and that marker, and return it. None if the text ends first."""
        return self.copy_until(markers, lambda _: None)

    def skip_ending(self, endings: Sequence[str]) -> Waits[bool]:
        """Read white space, and one of `endings`, or as much of it as the text ends with. Say whether one came."""
        yield from self.read_space()
        for ending in endings:
            if (yield from self.skip(ending)):
                return True
        for ending in endings:
            rest = self._ahead(len(ending))
            if self._has_ended and rest and ending.startswith(rest):
                self._take(len(rest))
                return True
        return False

    def copy(self, run: re.Pattern[str], sink: Sink) -> Waits[None]:
        """Copy a run of characters. The pattern must have the form `[...]*`."""
        while True:
            found = run.match(self._text, self._position)
            assert found is not None
            sink(self._take(found.end() - self._position))
            if self._position < len(self._text) or self._has_ended:
                return
            yield

    def read(self, run: re.Pattern[str]) -> Waits[str]:
        """Read a run of characters whole. The pattern must have the form `[...]*`."""
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def read_space(self) -> Waits[str]:
        """Read any white space."""
        return self.read(_SPACE)

    def copy_until(self, markers: list[str], sink: Sink) -> Waits[str | None]:
        """Copy the text before the first marker, read that marker and return it. None if the text ends first.

        No marker may hold another, except at its end. The beginning of one, where the text was cut short, is dropped.
        """
        marker = yield from self._copy_before(markers, sink)
        self._take(len(marker or ""))
        return marker

    def read_before(self, markers: list[str]) -> Waits[str]:
        """Read the text before the first marker whole. The marker is left unread."""
        pieces: list[str] = []
        yield from self._copy_before(markers, pieces.append)
        return "".join(pieces)

    def _copy_before(self, markers: list[str], sink: Sink) -> Waits[str | None]:
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            found = pattern.search(self._text, self._position)
            if found:
                sink(self._take(found.start() - self._position))
                return found[0]
            rest = self._text[self._position :]
            num_certain = len(rest)
            if self._is_cut or not self._has_ended:
                num_certain = min((start_of_partial(rest, marker) for marker in markers), default=len(rest))
            sink(self._take(num_certain))
            if self._has_ended:
                self._take(len(rest))
                return None
            yield

    def copy_json(self, sink: Sink) -> Waits[None]:
        """Copy one JSON value, found by its quotes and brackets alone. A tag outside a string ends one left open."""
        first_char = yield from self.peek()
        if first_char == '"':
            sink(self._take(1))
            yield from self._copy_rest_of_string(sink)
        elif first_char in ("{", "["):
            sink(self._take(1))
            yield from self.copy_rest_of_json(sink)
        else:
            yield from self.copy(_JSON_SCALAR, sink)

    def copy_rest_of_json(self, sink: Sink) -> Waits[None]:
        """Copy what is left of the JSON object or array that has been opened."""
        depth = 1
        while depth > 0:
            yield from self.copy(_UNTIL_BRACKET_OR_TAG, sink)
            char = yield from self.peek()
            if char in ("", "<"):
                return
            sink(self._take(1))
            if char == '"':
                yield from self._copy_rest_of_string(sink)
            else:
                depth += 1 if char in "{[" else -1

    def read_json(self) -> Waits[str]:
        """Read the source of one JSON value whole."""
        pieces: list[str] = []
        yield from self.copy_json(pieces.append)
        return "".join(pieces)

    def _copy_rest_of_string(self, sink: Sink) -> Waits[None]:
        while True:
            yield from self.copy(_UNTIL_QUOTE_OR_ESCAPE, sink)
            char = self._take(1)
            sink(char)
            if char != "\\":
                return
            yield from self.peek()  # waits for the escaped character
            sink(self._take(1))

    def _ahead(self, count: int) -> str:
        return self._text[self._position : self._position + count]

    def _take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        if self._tentative is not None:
            self._tentative.append(text)
        return text
