"""What the dialects share that write each argument as an element: a key, and a value up to a closing tag.

A string has no quotes and no escapes, and any other value is JSON. So only the tool's schema can say whether `5` is a
number or a string.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import Json
from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.argument_rules import ArgumentRules
from nybble_server.text.dialects.literal_calls import PYTHON_WORDS, escape, word_values
from nybble_server.text.grammars import literal
from nybble_server.text.schema_cases import SchemaCases, has_room_for

# Text that may yet turn out to be JSON other than a string. The limits keep the test short.
_MAY_BE_JSON = re.compile(r"\s{0,16}(?:[\[{]|[\w.+-]{0,64}\s{0,16}\Z)")
_FIRST_CHARS = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": r"\{"}


def spell_value(value: Any) -> str:
    """The text of an argument's value."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def value_rule(rules: ArgumentRules, schema: Any, closer: str, *, lead: str = "", is_pythonic: bool = False) -> str:
    """The grammar of a value, then `lead` and `closer`. With `is_pythonic`, `True` and its like are allowed too."""
    grammar = rules.grammar
    cases = rules.cases.of(schema)
    strings = [case for case in cases if case["type"] == "string"]
    others = [case for case in cases if case["type"] in _FIRST_CHARS]
    if {"type": "string"} in strings:  # any text is allowed, and it is valid whether or not it is read as one of these
        others = [case for case in others if case.keys() != {"type"}]
    # Else a string could be read as a number or an object that breaks the schema.
    not_first = "".join(sorted({_FIRST_CHARS[case["type"]] for case in others}))
    texts = [rules.raw_text(case, closer, not_first=not_first) for case in strings]
    for value in word_values(cases):
        texts.append(literal(json.dumps(value)))
        if is_pythonic:
            texts.append(literal(str(value)))
    alternatives = []
    if texts:
        alternatives.append(grammar.terminal_then(" | ".join(texts), closer, lead=lead))
    if others:
        alternatives.append(f"{rules.as_json(others)} {grammar.exactly(lead, closer)}")
    return grammar.one_of(alternatives)


class ElementCall:
    """Begins a call, and passes on its elements as one JSON object. That stays open unless `finish` is called."""

    def __init__(self, cursor: TextCursor, answer: AnswerBuilder, name: str) -> None:
        self._cursor = cursor
        self._answer = answer
        schema = answer.tools.get(name, {})
        self._cases = SchemaCases(schema)
        self._objects = [case for case in self._cases.of(schema) if case["type"] == "object"]
        self._separator = ""
        answer.begin_call(name)
        answer.add_arguments("{")

    def parse_value(self, key: str, closers: Sequence[str]) -> Waits[bool]:
        """Read a value and one of `closers`, and say whether that came."""
        self._answer.add_arguments(f'{self._separator}"{escape(key)}": ')
        self._separator = ", "
        value = _Value(self._answer, self._cases_of(key))
        if not value.may_be_string and (yield from self._cursor.peek()) in ("{", "["):
            yield from self._cursor.copy_json(value.add)  # whose strings may hold the closer
        closer = yield from self._cursor.copy_until(list(closers), value.add)
        if closer is not None:
            value.finish()
        return closer is not None

    def finish(self) -> None:
        """End the arguments."""
        self._answer.add_arguments("}")

    def _cases_of(self, key: str) -> list[Json]:
        schemas = [case["properties"][key] for case in self._objects if key in case.get("properties", ())]
        schemas = schemas or [case.get("additionalProperties") or {} for case in self._objects] or [{}]
        return [case for schema in schemas for case in self._cases.of(schema)]


class _Value:
    """Passes on one value as JSON. A string goes out as it comes, once it can be nothing else."""

    def __init__(self, answer: AnswerBuilder, cases: list[Json]) -> None:
        self._answer = answer
        self._others = [case for case in cases if case["type"] != "string"]
        self.may_be_string = len(self._others) < len(cases)
        self._held: str | None = ""  # None once it is known to be a string

    def add(self, text: str) -> None:
        if self._held is None:
            self._answer.add_arguments(escape(text))
            return
        self._held += text
        if self.may_be_string and not (self._others and _MAY_BE_JSON.match(self._held)):
            self._answer.add_arguments(f'"{escape(self._held)}')
            self._held = None

    def finish(self) -> None:
        if self._held is None:
            self._answer.add_arguments('"')
        else:
            self._answer.add_arguments(self._as_json(self._held) or f'"{escape(self._held)}"')

    def _as_json(self, text: str) -> str | None:
        """The JSON that the text stands for, unless it is to be taken as a string."""
        source = PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            value = json.loads(source, parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            return None
        if self.may_be_string and not any(has_room_for(case, value) for case in self._others):
            return None
        return source
