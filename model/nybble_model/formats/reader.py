"""What a reader of another tool's format does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import regex

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, first_line
from nybble_model.formats.lazy import LazyWeight
from nybble_model.planning.sizes import SizedMatrix
from nybble_model.storage.tensor_store import TensorStore

Shape = tuple[int, int]
_LONGEST_PATTERN = 100_000
_MOST_REPEATS = 10_000  # compiling unrolls counted repeats, and nested ones multiply


class FormatReader(ABC):
    """Whether a module is quantized is decided by the tensors that it has. Every tool matches its skip list in a
    way of its own, so the settings are only a check on that."""

    packed_fields: ClassVar[tuple[str, ...]]  # a module that has one of these tensors is not dense
    skippable: tuple[str, ...] = ()  # fnmatch patterns of tensors that the tool writes and we have no need of

    def __init__(self, settings: Config, layout: Layout) -> None:
        self.settings, self.layout = settings, layout
        self.notes: list[str] = []  # what the user should know, though loading goes on

    @abstractmethod
    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        """The matrix's size by the settings alone, or None if they leave it dense."""

    @abstractmethod
    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        """The checked matrix, or None if it is an ordinary dense one."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def is_converted(self, module: str, skipped: Iterable[str] = ()) -> bool:
        """For tools that convert every linear layer of the blocks, but for those with a skipped part of a name."""
        return module not in self.layout.matrices(None) and not any(part in module for part in skipped)


def matches(pattern: str, module: str) -> bool:
    """Whether a checkpoint's regular expression matches from the start of the name. It cannot hang us."""
    try:
        repeats = 1
        for count in regex.findall(r"\{\s*([0-9]+)", pattern[:_LONGEST_PATTERN]):
            repeats = min(repeats * max(1, int(count[:9])), _MOST_REPEATS + 1)
        if len(pattern) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
            raise ValueError("it is too large")
        return regex.match(pattern, module, timeout=2) is not None
    except (regex.error, TimeoutError, ValueError, RecursionError) as error:
        cause = f"The quantization settings have a pattern, {pattern[:80]!r}, that cannot be used: {first_line(error)}."
        raise NybbleError(cause, "Correct it.") from None
