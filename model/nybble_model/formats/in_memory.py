"""A matrix in host memory, which can stand wherever one in a checkpoint does."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight, CodebookWeight, Weight
from nybble_model.formats.lazy import ALL
from nybble_model.storage.manifest import Layer


@dataclass(frozen=True, slots=True)
class InMemoryWeight:
    weight: Weight
    transform: InputTransform | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @property
    def column_step(self) -> int:
        return self.shape[1]

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        assert columns.indices(self.shape[1]) == (0, self.shape[1], 1)
        return self.weight.rows(rows)


def restore_packed(module: str, layer: Layer, tensors: Mapping[str, Tensor], num_inputs: int) -> InMemoryWeight:
    """The inverse of `store_packed`, for what this quantizer writes. Raises KeyError or ValueError on a misfit."""
    codes, scales, record = tensors[f"{module}.codes"], tensors[f"{module}.scales"], layer.transform
    sizes = {"bits": layer.bits, "group_size": layer.group_size, "num_inputs": num_inputs}
    weight: Weight
    if layer.type == "affine":
        zeros = tensors[f"{module}.zeros"] if layer.has_zeros else None
        weight = AffineWeight(codes=codes, scales=scales, zeros=zeros, **sizes)
    else:
        weight = CodebookWeight(codes=codes, scales=scales, table=tensors[f"{module}.table"], **sizes)
    if record is None:
        return InMemoryWeight(weight)
    transform = InputTransform(scale=(scale := tensors[f"{module}.input_scale"]), hadamard=record.hadamard)
    if (scale.shape, scale.dtype) != ((num_inputs,), torch.float32) or num_inputs % record.hadamard:
        raise ValueError(f"{module} has a transform of another width")
    return InMemoryWeight(weight, transform)
