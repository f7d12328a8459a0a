"""What the dialects share that write arguments as the literals of a language: `{city:"Bern"}` or `(city='Bern')`."""

import json
import re
import string
from collections.abc import Sequence

from nybble_server.text.conversation import Json
from nybble_server.text.cursor import Sink, TextCursor, Waits
from nybble_server.text.json_input import MAX_DEPTH
from nybble_server.text.schema_cases import has_room_for

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
KEY_STOPS = {":": ":}<\n", "=": "=)<\n"}  # what ends a key without quotes, by the sign that should come after it

_BARE_KEYS = {sign: re.compile(f"[^{re.escape(stops)}]*") for sign, stops in KEY_STOPS.items()}
_BARE_VALUE = re.compile(r"[^,{}\[\]()<\n]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_UNTIL_QUOTE_OR_ESCAPE = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_AFTER_STRING = ("", *",:=)]}")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{char: char for char in "\\/'\""}}
_NUM_HEX_DIGITS = {"x": 2, "u": 4}


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def word_values(cases: Sequence[Json]) -> list[bool | None]:
    """Those of true, false and null that any of a schema's cases allows."""
    return [value for value in (True, False, None) if any(has_room_for(case, value) for case in cases)]


class LiteralReader:
    """Passes on literals as JSON, as they come. Each method says whether what it read was whole and well formed.

    If it was not, the JSON is left open, so that a broken call cannot pass for a whole one.
    `raw_quote` is a marker around strings that have no escapes.
    """

    def __init__(self, cursor: TextCursor, sink: Sink, raw_quote: str | None = None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._raw_quote = raw_quote

    def members(self, sign: str, closer: str, depth: int = 0) -> Waits[bool]:
        """Read the rest of an object that has been opened. It has `sign` between each key and its value."""
        self._sink("{")
        separator = ""
        while not (yield from self._skip(closer)):
            key = yield from self._key(sign)
            if key is None or not (yield from self._skip(sign)):
                return False
            self._sink(f"{separator}{key}: ")
            separator = ", "
            if not (yield from self._item(closer, depth)):
                return False
        self._sink("}")
        return True

    def _list(self, closer: str, depth: int) -> Waits[bool]:
        self._sink("[")
        separator = ""
        while not (yield from self._skip(closer)):
            self._sink(separator)
            separator = ", "
            if not (yield from self._item(closer, depth)):
                return False
        self._sink("]")
        return True

    def _item(self, closer: str, depth: int) -> Waits[bool]:
        """A value, and the comma after it unless it is the last."""
        if depth >= MAX_DEPTH or not (yield from self._value(depth + 1)):
            return False
        return (yield from self._skip(",")) or (yield from self._cursor.peek()) == closer

    def _key(self, sign: str) -> Waits[str | None]:
        pieces: list[str] = []
        is_whole = yield from self._string(pieces.append)
        if is_whole is not None:
            return "".join(pieces) if is_whole else None
        key = yield from self._cursor.read(_BARE_KEYS[sign])
        return f'"{escape(key.rstrip(" "))}"' if key else None

    def _value(self, depth: int) -> Waits[bool]:
        if (yield from self._skip("{")):
            return (yield from self.members(":", "}", depth))
        for opener, closer in ("[", "]"), ("(", ")"):
            if (yield from self._cursor.skip(opener)):
                return (yield from self._list(closer, depth))
        is_whole = yield from self._string(self._sink)
        if is_whole is not None:
            return is_whole
        word = (yield from self._cursor.read(_BARE_VALUE)).strip()
        if not word or self._cursor.has_run_out:
            return False
        source = PYTHON_WORDS.get(word, word)
        self._sink(source if _JSON_SCALAR.fullmatch(source) else f'"{escape(word)}"')
        return True

    def _string(self, sink: Sink) -> Waits[bool | None]:
        """None if no string comes next."""
        cursor = self._cursor
        if self._raw_quote and (yield from cursor.skip(self._raw_quote)):
            sink('"')
            is_whole = (yield from cursor.copy_until([self._raw_quote], lambda text: sink(escape(text)))) is not None
        elif (yield from cursor.peek()) in _UNTIL_QUOTE_OR_ESCAPE:
            sink('"')
            is_whole = yield from self._rest_of_quoted((yield from cursor.read_char()), sink)
        else:
            return None
        if is_whole:
            sink('"')
        return is_whole

    def _rest_of_quoted(self, quote: str, sink: Sink) -> Waits[bool]:
        cursor = self._cursor
        while True:
            yield from cursor.copy(_UNTIL_QUOTE_OR_ESCAPE[quote], lambda text: sink(escape(text)))
            char = yield from cursor.read_char()
            if not char:
                return False
            if char == "\\":
                sink((yield from self._rest_of_escape()))
                continue
            # Some templates escape nothing, and their models write 'it's'.
            space = yield from cursor.read_space()
            if (yield from cursor.peek()) in _AFTER_STRING:
                return True
            sink(escape(quote + space))

    def _rest_of_escape(self) -> Waits[str]:
        """Read what follows a backslash, and return it as JSON has it. As in Python, an unknown escape is text."""
        cursor = self._cursor
        letter = yield from cursor.read_char()
        if letter in _ESCAPES:
            return escape(_ESCAPES[letter])
        num_digits = _NUM_HEX_DIGITS.get(letter, 0)
        digits = ""
        while len(digits) < num_digits and (yield from cursor.peek()) in set(string.hexdigits):
            digits += yield from cursor.read_char()
        if digits and len(digits) == num_digits:
            return f"\\u{digits:0>4}"
        return "" if cursor.has_run_out else escape(f"\\{letter}{digits}")

    def _skip(self, word: str) -> Waits[bool]:
        yield from self._cursor.read_space()
        return (yield from self._cursor.skip(word))
