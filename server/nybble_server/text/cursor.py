"""Reads text that is still arriving. A method that needs more than there is yields until there is."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from nybble_server.text.stop_strings import start_of_partial

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_VALUE = re.compile(r'[^"{}\[\]<]*')


class TextCursor:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self.taken: list[str] | None = None  # what has been read, while it is not yet known what it is

    def add(self, text: str, *, final: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, final

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, word: str) -> Waits[bool]:
        while len(ahead := self._text[self._at : self._at + len(word)]) < len(word):
            if self._ended or not word.startswith(ahead):
                break
            yield
        return ahead == word and bool(self.take(len(word)))

    def copy(self, run: re.Pattern[str], sink: Sink) -> Waits[None]:
        while True:
            found = run.match(self._text, self._at)
            assert found is not None
            sink(self.take(found.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def read(self, run: re.Pattern[str]) -> Waits[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def copy_until(self, markers: list[str], sink: Sink) -> Waits[str | None]:
        """Reads the marker too, and returns it. No marker may hold another."""
        while True:
            rest = self._text[self._at :]
            if found := [(start, marker) for marker in markers if (start := rest.find(marker)) >= 0]:
                start, marker = min(found)
                sink(self.take(start))
                return self.take(len(marker))
            held = [] if self._ended else [start_of_partial(rest, marker) for marker in markers]
            sink(self.take(min(held, default=len(rest))))
            if self._ended:
                return None
            yield

    def copy_json(self, sink: Sink) -> Waits[None]:
        """One value, by its quotes and brackets alone. A tag outside a string ends one that was left open."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.copy(_SCALAR, sink)
            return
        depth = 0
        while (char := (yield from self.peek())) not in ("", "<"):
            sink(self.take(1))
            if char == '"':
                yield from self._copy_rest_of_string(sink)
            depth += (char in "{[") - (char in "}]")
            if depth == 0:
                return
            yield from self.copy(_IN_VALUE, sink)

    def read_json(self) -> Waits[str]:
        pieces: list[str] = []
        yield from self.copy_json(pieces.append)
        return "".join(pieces)

    def _copy_rest_of_string(self, sink: Sink) -> Waits[None]:
        while True:
            yield from self.copy(_IN_STRING, sink)
            sink(char := self.take(1))
            if char != "\\":
                return
            yield from self.peek()
            sink(self.take(1))
