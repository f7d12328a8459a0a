"""The parts of an answer: reasoning, text and tool calls."""

import json
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from nybble_server.text.conversation import Json

PartKind = Literal["reasoning", "text", "call", "arguments"]


class AnswerPart(NamedTuple):
    """A piece of an answer. A "call" holds a function's name, and the "arguments" after it are pieces of its JSON.

    The "arguments" of a custom tool are its plain text.
    """

    kind: PartKind
    text: str


class AnswerBuilder:
    """Collects the parts that a parser finds, until they are taken."""

    def __init__(self, tools: Mapping[str, Json], max_calls: int | None, custom_tools: Collection[str] = ()) -> None:
        self.tools = tools  # the schema of each tool's parameters, by its name
        self.num_calls = 0
        self._max_calls = max_calls  # later ones are dropped
        self._custom_tools = custom_tools
        self._held_space: list[str] = []  # white space next to a call is only layout
        self._held_arguments: list[str] | None = None  # of a custom tool, until they are whole
        self._parts: list[tuple[PartKind, list[str]]] = []

    def add_reasoning(self, text: str) -> None:
        """Add a piece of reasoning."""
        self._end_custom_call()
        self._add("reasoning", text)

    def add_text(self, text: str) -> None:
        """Add a piece of text. If a call may follow, white space at its end waits for what comes next."""
        words = text.rstrip() if self.tools else text
        if words:
            self._end_custom_call()
            self._add("text", "".join([*self._held_space, words]))
            self._held_space = []
        self._held_space.append(text[len(words) :])

    def begin_call(self, name: str) -> None:
        """Begin a call of the function `name`."""
        self._end_custom_call()
        self.num_calls += 1
        self._held_space = []
        if self._is_call_wanted():
            self._add("call", name)
            if name in self._custom_tools:
                self._held_arguments = []

    def add_arguments(self, text: str) -> None:
        """Add a piece of the current call's arguments. The pieces must join to a JSON object."""
        if self._held_arguments is not None:
            self._held_arguments.append(text)
        elif self._is_call_wanted():
            self._add("arguments", text)

    def finish(self) -> None:
        """End the answer."""
        self._end_custom_call()
        if self.num_calls == 0:
            self._add("text", "".join(self._held_space))

    def take_parts(self) -> list[AnswerPart]:
        """The parts that were added since the last time."""
        parts = [AnswerPart(kind, "".join(pieces)) for kind, pieces in self._parts]
        self._parts = []
        return parts

    def _is_call_wanted(self) -> bool:
        return self._max_calls is None or self.num_calls <= self._max_calls

    def _end_custom_call(self) -> None:
        if self._held_arguments is not None:
            self._add("arguments", _custom_input("".join(self._held_arguments)))
            self._held_arguments = None

    def _add(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if kind == "call" or not self._parts or self._parts[-1][0] != kind:
            self._parts.append((kind, []))
        self._parts[-1][1].append(text)


def _custom_input(arguments: str) -> str:
    """The one string in a custom tool's arguments, whatever the model has named it, or else all that it wrote."""
    for ending in ("", "}", '"}'):  # they may have been cut
        try:
            (text,) = json.loads(arguments + ending, strict=False).values()
            return str(text.encode().decode())  # fails for anything but a string of whole characters
        except (ValueError, AttributeError, RecursionError):
            continue
    return arguments
