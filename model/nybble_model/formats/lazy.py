"""The lazy weight matrix that every format gives, and how to fold its input transform into its values."""

from typing import Protocol

from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, Weight, stack_rows
from nybble_model.planning.sizes import SizedMatrix


class LazyWeight(SizedMatrix, Protocol):
    """A weight matrix whose metadata has been checked and whose values are still on disk."""

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Read some output channels and stored columns. The columns start at a multiple of `column_step`."""


def folding_steps(transform: InputTransform | None) -> list[InputTransform]:
    """The transforms that fold a rotation and a scale into rows of weights: each, transposed, in reverse order."""
    steps = []
    if transform is not None and transform.hadamard > 1:
        steps.append(InputTransform(hadamard=transform.hadamard))
    if transform is not None and transform.scale is not None:
        steps.append(InputTransform(scale=transform.scale))
    return steps


def fold(values: Tensor, transform: InputTransform | None, num_inputs: int) -> Tensor:
    """Turn dequantized fp32 rows [n, K] into the rows [n, num_inputs] that do the same without the transform."""
    for step in folding_steps(transform):
        values = ReferenceBackend(values.device).prepare(values, step.to(values.device))
    if transform is None or transform.gather is None:
        return values
    column_of_input = transform.gather.argsort()[-num_inputs:]  # padding is -1, so it sorts first
    return values[:, column_of_input.to(values.device)]


def read_rows(matrix: LazyWeight, rows: Tensor) -> Weight:
    """Scattered rows of a matrix, read a chunk at a time. They keep their order only if `rows` is sorted."""
    parts = []
    for chunk in row_chunks(matrix.shape):
        inside = rows[(rows >= chunk.start) & (rows < chunk.stop)]
        if len(inside):
            parts.append(matrix.read(chunk).rows(inside - chunk.start))
    return stack_rows(parts)
