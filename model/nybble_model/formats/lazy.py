"""What every format's reader returns."""

from typing import Protocol

from torch import Tensor

from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, Weight
from nybble_model.planning.sizes import SizedMatrix


class LazyWeight(SizedMatrix, Protocol):
    """A matrix whose metadata has been checked and whose values are still on disk."""

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight: ...


def folding_steps(transform: InputTransform | None) -> list[InputTransform]:
    """What folds a transform's rotation and scale into rows of weights: each, transposed, in reverse order."""
    if transform is None:
        return []
    rotation = [InputTransform(hadamard=transform.hadamard)] * (transform.hadamard > 1)
    return rotation + [InputTransform(scale=transform.scale)] * (transform.scale is not None)


def fold(values: Tensor, transform: InputTransform | None, num_inputs: int) -> Tensor:
    """Dequantized fp32 rows [n, K] -> the rows [n, num_inputs] that do the same without the transform."""
    for step in folding_steps(transform):
        values = ReferenceBackend(values.device).prepare(values, step.to(values.device))
    if transform is None or transform.gather is None:
        return values
    return values[:, transform.gather.argsort()[-num_inputs:].to(values.device)]
