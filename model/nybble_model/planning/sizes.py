"""A model known by the sizes of its matrices, with or without weights behind them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from nybble_kernels.packing import ceil_div, packed_bytes
from nybble_kernels.transform import InputTransform
from nybble_model.architecture.layout import Layout


class SizedMatrix(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs). A transform that pads makes the stored matrix wider than that."""

    @property
    def transform(self) -> InputTransform | None: ...

    @property
    def nbytes(self) -> int:
        """As a weight type of the kernels, with its table and its transform."""

    @property
    def column_step(self) -> int:
        """Stored columns can be cut at multiples of this."""


class SizedModel(Protocol):
    """A Checkpoint or a PaperModel."""

    @property
    def layout(self) -> Layout: ...

    @property
    def matrices(self) -> Mapping[str, SizedMatrix]: ...


@dataclass(frozen=True, slots=True)
class PaperMatrix:
    shape: tuple[int, int]
    nbytes: int
    column_step: int = 1
    transform: InputTransform | None = None


@dataclass(frozen=True, slots=True)
class PaperModel:
    layout: Layout
    matrices: Mapping[str, SizedMatrix]  # every module that the layout names


def transform_bytes(transform: InputTransform | None) -> int:
    return sum(part.nbytes for part in (transform.gather, transform.scale) if part is not None) if transform else 0


def dense_size(shape: tuple[int, int], element_bytes: int = 2) -> PaperMatrix:
    return PaperMatrix(shape, math.prod(shape) * element_bytes)


def packed_size(
    shape: tuple[int, int],
    bits: int,
    group_size: int,
    *,
    has_zeros: bool = False,
    is_codebook: bool = False,
    weights_per_code: int = 1,
    transform: InputTransform | None = None,
) -> PaperMatrix:
    """`bits` are those of one code."""
    width = transform.width(shape[1]) if transform else shape[1]
    row = packed_bytes(ceil_div(width, weights_per_code), bits) + 2 * (1 + has_zeros) * ceil_div(width, group_size)
    nbytes = shape[0] * row + is_codebook * 4 * 2**bits * weights_per_code + transform_bytes(transform)
    return PaperMatrix(shape, nbytes, math.lcm(group_size, transform.hadamard if transform else 1), transform)
