"""Reads and writes the unquantized matrices of an ordinary transformers checkpoint."""

from dataclasses import dataclass

from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, DenseWeight
from nybble_model.architecture.layout import Layout
from nybble_model.storage.tensor_store import StoredTensor, TensorStore


@dataclass(frozen=True, slots=True)
class LazyDense:
    """An unquantized matrix whose values stay on disk until they are read."""

    values: StoredTensor
    shape: tuple[int, int]
    transposed: bool  # whether it is stored [K, N]
    column_step: int = 1
    is_trellis: bool = False
    transform: InputTransform | None = None

    @property
    def nbytes(self) -> int:
        """The size of the stored values."""
        return self.values.nbytes

    def read(self, rows: slice = ALL, columns: slice = ALL) -> DenseWeight:
        """Read some output and input channels."""
        if self.transposed:
            return DenseWeight(self.values.read(columns, rows).T.contiguous())
        return DenseWeight(self.values.read(rows, columns))


def find_dense(store: TensorStore, layout: Layout, module: str, shape: tuple[int, int]) -> LazyDense:
    """A module's dense matrix of that (outputs, inputs)."""
    transposed = layout.is_transposed(module)
    stored_shape = shape[::-1] if transposed else shape
    return LazyDense(store.find(f"{module}.weight", stored_shape), shape, transposed)


def dense_tensors(layout: Layout, module: str, values: Tensor) -> dict[str, Tensor]:
    """A module's [N, K] matrix, named and oriented as transformers stores it."""
    return {f"{module}.weight": values.T if layout.is_transposed(module) else values}
