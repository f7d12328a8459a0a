"""Presents a packed matrix as a dense one, for exports and for a quantizer that starts from FP8 or FP4."""

import math
from dataclasses import dataclass

import torch

from nybble_kernels.packing import row_chunks
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, DenseWeight
from nybble_model.formats.lazy import LazyWeight, fold


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A packed matrix that is read as a dense one of type `dtype`, with its input transform folded in."""

    packed: LazyWeight
    dtype: torch.dtype
    column_step: int = 1
    is_trellis: bool = False
    transform: InputTransform | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        return self.packed.shape

    @property
    def nbytes(self) -> int:
        """The size of the dense values."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice = ALL, columns: slice = ALL) -> DenseWeight:
        """Read some output and input channels."""
        weight = self.packed.read(rows)
        num_inputs = self.shape[1]
        values = torch.empty((weight.shape[0], num_inputs), dtype=self.dtype)
        for chunk in row_chunks(weight.shape):
            values[chunk] = fold(weight.rows(chunk).dequantize(), self.packed.transform, num_inputs)
        return DenseWeight(values[:, columns].contiguous())
