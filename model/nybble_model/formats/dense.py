"""Ordinary transformers checkpoints."""

from dataclasses import dataclass

from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, DenseWeight
from nybble_model.architecture.layout import Layout
from nybble_model.storage.tensor_store import StoredTensor, TensorStore


@dataclass(frozen=True, slots=True)
class LazyDense:
    values: StoredTensor
    shape: tuple[int, int]
    transposed: bool
    column_step: int = 1
    transform: InputTransform | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def read(self, rows: slice = ALL, columns: slice = ALL) -> DenseWeight:
        if self.transposed:
            return DenseWeight(self.values.read(columns, rows).T.contiguous())
        return DenseWeight(self.values.read(rows, columns))


def find_dense(store: TensorStore, layout: Layout, module: str, shape: tuple[int, int]) -> LazyDense:
    transposed = layout.is_transposed(module)
    return LazyDense(store.find(f"{module}.weight", shape[::-1] if transposed else shape), shape, transposed)


def dense_tensors(layout: Layout, module: str, values: Tensor) -> dict[str, Tensor]:
    return {f"{module}.weight": values.T if layout.is_transposed(module) else values}
