"""The base class of the readers of other tools' quantized formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from typing import ClassVar

import regex

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import Fused, PerExpert
from nybble_model.architecture.experts import Stack
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, first_line
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.packed_stacks import stack_experts
from nybble_model.planning.sizes import SizedMatrix
from nybble_model.storage.tensor_store import FLOATS, TensorStore

Shape = tuple[int, int]  # (outputs, inputs)

_MAX_PATTERN_LENGTH = 100_000
_MAX_REPEATS = 10_000  # compiling unrolls counted repeats, and nested ones multiply
_MATCH_TIMEOUT_S = 2
_CACHED_PATTERNS = 4096  # each is tried on every expert's modules, and there may be several for each layer


class FormatReader(ABC):
    """Maps the tensors that another quantization tool wrote onto the weight types of the kernels.

    Whether a module is quantized is decided by the tensors that it has. Every tool matches its skip list in a way
    of its own, so the settings are only a check on that.
    """

    packed_fields: ClassVar[tuple[str, ...]]  # a module that has one of these tensors is not dense
    skippable: tuple[str, ...] = ()  # fnmatch patterns of tensors that the tool writes and we have no need of

    def __init__(self, settings: Config, layout: Layout) -> None:
        self.settings = settings
        self.layout = layout
        self.notes: list[str] = []  # what the user should know, though loading goes on

    @abstractmethod
    def expect(self, module: str, shape: Shape) -> SizedMatrix | None:
        """The matrix's size by the settings alone, or None if they leave it dense."""

    @abstractmethod
    def find(self, store: TensorStore, module: str, shape: Shape) -> LazyWeight | None:
        """The checked matrix, or None if it is an ordinary dense one.

        Look up every tensor that it will read before returning: one that was not looked up counts as unused.
        """

    def expect_experts(self, stack: Stack) -> SizedMatrix | None:
        """As `expect`, for one projection of all of a layer's experts. The first expert speaks for all."""
        module = stack.place.module(0) if isinstance(stack.place, PerExpert) else stack.module
        return self.expect(module, stack.shape)

    def find_experts(self, store: TensorStore, stack: Stack) -> LazyWeight | None:
        """As `find`, for one projection of all of a layer's experts: their stacked matrix [E * N, K]."""
        place = stack.place
        if isinstance(place, Fused):
            return None if store.dtype(place.tensor) in FLOATS else self.find_fused(store, stack, place)
        modules = map(place.module, range(stack.num_experts))
        return stack_experts(stack, place, [self.find(store, module, stack.expert_shape) for module in modules])

    def find_fused(self, store: TensorStore, stack: Stack, place: Fused) -> LazyWeight:
        """The stacked matrix of experts that have neither modules of their own nor a dense tensor."""
        raise NybbleError(
            f"The weights in {store.path} hold no dense {place.tensor}, and no module for each of its experts.",
            "nybble reads this format only with such modules. Use a copy that has them, or the unquantized model.",
        )

    def note(self, text: str) -> None:
        """Add a warning for the user, once."""
        if text not in self.notes:
            self.notes.append(text)

    def is_converted(self, module: str, skipped: Iterable[str] = ()) -> bool:
        """The usual rule: every matrix of a decoder layer is quantized, unless its name holds a skipped part."""
        is_in_layer = module not in self.layout.matrices(None)
        return is_in_layer and not any(part in module for part in skipped)


def matches(pattern: str, module: str) -> bool:
    """Whether a checkpoint's regular expression matches from the start of the name. It cannot hang us."""
    try:
        return _compile(pattern).match(module, timeout=_MATCH_TIMEOUT_S) is not None
    except (regex.error, TimeoutError, ValueError, RecursionError) as error:
        cause = f"The quantization settings have a pattern, {pattern[:80]!r}, that cannot be used: {first_line(error)}."
        raise NybbleError(cause, "Correct it.") from None


@lru_cache(maxsize=_CACHED_PATTERNS)
def _compile(pattern: str) -> "regex.Pattern[str]":
    _check_pattern_size(pattern)
    return regex.compile(pattern)


def _check_pattern_size(pattern: str) -> None:
    """The timeout covers matching, but not compiling."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ValueError("it is too large")
    num_repeats = 1
    for count in regex.findall(r"\{\s*([0-9]{1,9})", pattern):
        num_repeats *= max(1, int(count))
        if num_repeats > _MAX_REPEATS:
            raise ValueError("it is too large")
