"""What the dialects share that write a call as a JSON object, `{"name": ..., "arguments": {...}}`."""

import json
from collections.abc import Mapping

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import EarlierCall
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.grammars import GrammarBuilder

_ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix them up, so either is read


def spell_call(call: EarlierCall, arguments_key: str = "arguments") -> str:
    """One call as a JSON object."""
    return json.dumps({"name": call.name, arguments_key: call.arguments}, ensure_ascii=False)


def call_rule(grammar: GrammarBuilder, tools: Mapping[str, str], arguments_key: str = "arguments") -> str:
    """The grammar of one call of any of `tools`."""
    alternatives = []
    for name, arguments in tools.items():
        # The lexer never backs out of a lexeme, so this is cut where other JSON that may come instead is cut.
        head = grammar.exactly("{", '"name"', ": ", f'"{name}"', ", ", f'"{arguments_key}"', ": ")
        alternatives.append(f"{head} {arguments} {grammar.exactly('}')}")
    return grammar.one_of(alternatives)


def parse_calls(cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool, closer: str = "") -> Waits[None]:
    """Read one call, or several with commas or semicolons between them, in a list or not, and then any `closer`."""
    num_calls_before = answer.num_calls
    yield from cursor.read_space()
    is_list = yield from cursor.skip("[")
    yield from cursor.read_space()
    if is_list and closer and (yield from cursor.skip("]")):  # SmolLM2's way to say that it needs no call
        if (yield from cursor.skip_ending([closer])):
            cursor.commit()
        return
    while (yield from _CallParser(cursor, answer, is_marked=is_marked).parse()):
        cursor.commit()
        yield from cursor.read_space()
        has_separator = (yield from cursor.skip(",")) or (yield from cursor.skip(";"))
        if not has_separator:
            break
    if answer.num_calls == num_calls_before:
        return
    for ending in ("]" if is_list else "", closer):
        if ending and (yield from cursor.skip_ending([ending])):
            cursor.commit()


def parse_arguments(cursor: TextCursor, answer: AnswerBuilder) -> Waits[None]:
    """Pass on the arguments of the current call as they come. None at all become `{}`."""
    if (yield from cursor.peek()) in ("{", "["):
        yield from cursor.copy_json(answer.add_arguments)
    else:
        source = yield from cursor.read_json()
        if not cursor.has_run_out:  # or a call that was cut would look whole
            answer.add_arguments(_unquote_arguments(source) or "{}")


class _CallParser:
    """Reads one JSON object that may be a call, whose members come in any order.

    After a marker, a name makes a call. Without one, it takes the name of a known tool, and arguments too.
    """

    def __init__(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> None:
        self._cursor = cursor
        self._answer = answer
        self._is_marked = is_marked
        self._name: str | None = None
        self._early_arguments = ""  # those that came before the name
        self._has_sent_arguments = False

    def parse(self) -> Waits[bool]:
        """Say whether the object was a call."""
        cursor = self._cursor
        yield from cursor.read_space()
        separator = "{"
        while (yield from cursor.skip(separator)):
            separator = ","
            key = yield from self._parse_key()
            if key is None:
                break
            may_be_call = yield from self._parse_value(key)
            if not may_be_call:
                return False
            yield from cursor.read_space()
        if self._name is None:
            return False
        if not self._has_sent_arguments:
            if not self._is_marked:
                return False
            if not cursor.has_run_out:
                self._answer.add_arguments("{}")
        yield from cursor.skip("}")
        return True

    def _parse_key(self) -> Waits[str | None]:
        cursor = self._cursor
        yield from cursor.read_space()
        source = yield from cursor.read_json()
        key = _decode_string(source)
        yield from cursor.read_space()
        if key is None or not (yield from cursor.skip(":")):
            return None
        yield from cursor.read_space()
        return key

    def _parse_value(self, key: str) -> Waits[bool]:
        """Say whether the object may still be a call. Ordinary JSON need not be held back any longer."""
        if key == "name" and self._name is None:
            return (yield from self._parse_name())
        if key in _ARGUMENTS_KEYS and not self._has_sent_arguments:
            yield from self._parse_arguments()
            return True
        if self._is_marked or self._name is not None or key == "type":
            yield from self._cursor.read_json()
            return True
        return False

    def _parse_name(self) -> Waits[bool]:
        source = yield from self._cursor.read_json()
        name = _decode_string(source)
        if not name:
            return False
        if not self._is_marked and name not in self._answer.tools:
            return False
        self._name = name
        if self._is_marked or self._early_arguments:
            self._answer.begin_call(name)
        if self._early_arguments:
            self._answer.add_arguments(self._early_arguments)
            self._has_sent_arguments = True
        return True

    def _parse_arguments(self) -> Waits[None]:
        if self._name is None:
            source = yield from self._cursor.read_json()
            self._early_arguments = _unquote_arguments(source)
            return
        if not self._is_marked:
            self._answer.begin_call(self._name)
        self._has_sent_arguments = True
        yield from parse_arguments(self._cursor, self._answer)


def _decode_string(source: str) -> str | None:
    """The value of a JSON string, if that is what `source` is and it can be sent on."""
    if not source.startswith('"'):
        return None
    try:
        value: str = json.loads(source, strict=False)
        value.encode()  # fails for half a surrogate pair
    except ValueError:
        return None
    return value


def _unquote_arguments(source: str) -> str:
    """Some models quote their arguments, as OpenAI's API does, or write null for none."""
    if source == "null":
        return ""
    unquoted = _decode_string(source)
    return source if unquoted is None else unquoted
