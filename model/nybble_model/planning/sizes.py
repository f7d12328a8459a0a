"""A model known by the sizes of its matrices, with or without weights behind them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.layout import Layout


class SizedMatrix(Protocol):
    """A weight matrix as planning sees it: its shape, its size and where it can be split."""

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs). A transform that pads makes the stored matrix wider than that."""

    @property
    def transform(self) -> InputTransform | None:
        """The input transform of its linear layer."""

    @property
    def nbytes(self) -> int:
        """As a weight type of the kernels, with its table and its transform."""

    @property
    def column_step(self) -> int:
        """Stored columns can be cut at multiples of this."""

    @property
    def is_trellis(self) -> bool:
        """Whether it is a trellis weight, which takes more room on a GPU than its stored bytes."""


@runtime_checkable
class WidenedMatrix(Protocol):
    """A `SizedMatrix` that may have two levels of scales, which a GPU widens to one."""

    @property
    def widened_nbytes(self) -> int:
        """Its `nbytes` after that."""


class SizedModel(Protocol):
    """A model as planning sees it: a Checkpoint, an Outline or a PaperModel."""

    @property
    def layout(self) -> Layout: ...

    @property
    def matrices(self) -> Mapping[str, SizedMatrix]: ...


@dataclass(frozen=True, slots=True)
class PaperMatrix:
    """A `SizedMatrix` with no weights behind it."""

    shape: tuple[int, int]
    nbytes: int
    column_step: int = 1
    transform: InputTransform | None = None
    is_trellis: bool = False


@dataclass(frozen=True, slots=True)
class PaperModel:
    """A `SizedModel` with no weights behind it, such as one that the quantizer is considering."""

    layout: Layout
    matrices: Mapping[str, SizedMatrix]  # every module that the layout names


def matrix_size(
    shape: tuple[int, int], weight_format: WeightFormat, transform: InputTransform | None = None
) -> PaperMatrix:
    """The size of a matrix of (outputs, inputs) in that format, behind that input transform."""
    is_trellis = weight_format.type == "trellis"
    if transform is None:
        return PaperMatrix(shape, weight_format.nbytes(shape), weight_format.column_step, is_trellis=is_trellis)
    stored_shape = shape[0], transform.width(shape[1])
    nbytes = weight_format.nbytes(stored_shape) + transform.nbytes
    return PaperMatrix(shape, nbytes, math.lcm(weight_format.column_step, transform.hadamard), transform, is_trellis)
