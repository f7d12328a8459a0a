"""The parts of an answer: reasoning, text and tool calls."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from nybble_server.text.conversation import Json

PartKind = Literal["reasoning", "text", "call", "arguments"]


class AnswerPart(NamedTuple):
    """A piece of an answer. A "call" holds a function's name, and the "arguments" after it are pieces of its JSON."""

    kind: PartKind
    text: str


class AnswerBuilder:
    """Collects the parts that a parser finds, until they are taken."""

    def __init__(self, tools: Mapping[str, Json], max_calls: int | None) -> None:
        self.tools = tools  # the schema of each tool's parameters, by its name
        self.num_calls = 0
        self._max_calls = max_calls  # later ones are dropped
        self._held_space = ""  # white space next to a call is only layout
        self._parts: list[AnswerPart] = []

    def add_reasoning(self, text: str) -> None:
        """Add a piece of reasoning."""
        self._add("reasoning", text)

    def add_text(self, text: str) -> None:
        """Add a piece of text. If a call may follow, white space at its end waits for what comes next."""
        if self.tools:
            pending = self._held_space + text
            text = pending.rstrip()
            self._held_space = pending[len(text) :]
        self._add("text", text)

    def begin_call(self, name: str) -> None:
        """Begin a call of the function `name`."""
        self.num_calls += 1
        self._held_space = ""
        if self._is_call_wanted():
            self._add("call", name)

    def add_arguments(self, text: str) -> None:
        """Add a piece of the current call's arguments. The pieces must join to a JSON object."""
        if self._is_call_wanted():
            self._add("arguments", text)

    def finish(self) -> None:
        """End the answer."""
        if self.num_calls == 0:
            self._add("text", self._held_space)

    def take_parts(self) -> list[AnswerPart]:
        """The parts that were added since the last time."""
        parts = self._parts
        self._parts = []
        return parts

    def _is_call_wanted(self) -> bool:
        return self._max_calls is None or self.num_calls <= self._max_calls

    def _add(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        self._parts.append(AnswerPart(kind, text))
