"""Our own format: an affine matrix is stored as `codes`, `scales` and perhaps `zeros`, always [N, ...]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import BLOCK, WIDTHS, ceil_div, packed_bytes
from nybble_kernels.weights import AffineWeight
from nybble_model.errors import NybbleError
from nybble_model.formats.lazy import ALL
from nybble_model.formats.tensors import StoredTensor, TensorStore
from nybble_model.manifest import Layer

QUANT_METHOD = "nybble"


@dataclass(frozen=True, slots=True, kw_only=True)
class LazyAffine:
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    layer: Layer
    shape: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.codes, self.scales, self.zeros) if tensor)

    @property
    def column_step(self) -> int:
        return self.layer.group_size

    def read(self, rows: slice = ALL, columns: slice = ALL) -> AffineWeight:
        bits, group_size = self.layer.bits, self.layer.group_size
        start, stop, _ = columns.indices(self.shape[1])
        assert start % group_size == 0
        groups = slice(start // group_size, ceil_div(stop, group_size))
        return AffineWeight(
            codes=self.codes.read(rows, slice(packed_bytes(start, bits), packed_bytes(stop, bits))),
            scales=self.scales.read(rows, groups),
            zeros=self.zeros.read(rows, groups) if self.zeros else None,
            bits=bits,
            group_size=group_size,
            num_inputs=stop - start,
        )


def find_affine(store: TensorStore, layer: Layer, module: str, shape: tuple[int, int]) -> LazyAffine:
    if layer.bits not in WIDTHS or not 0 < layer.group_size < 2**31 or layer.group_size % BLOCK:
        raise NybbleError(
            f"nybble.json gives {module} {layer.bits} bits in groups of {layer.group_size}, which no kernel has.",
            "Copy or quantize the model again.",
        )
    num_outputs, num_inputs = shape
    per_group = (num_outputs, ceil_div(num_inputs, layer.group_size))
    return LazyAffine(
        codes=store.find(f"{module}.codes", (num_outputs, packed_bytes(num_inputs, layer.bits)), (torch.uint8,)),
        scales=store.find(f"{module}.scales", per_group, (torch.float16,)),
        zeros=store.find(f"{module}.zeros", per_group, (torch.float16,)) if layer.has_zeros else None,
        layer=layer,
        shape=shape,
    )


def affine_tensors(module: str, weight: AffineWeight) -> dict[str, Tensor]:
    fields = {"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros}
    return {f"{module}.{field}": tensor for field, tensor in fields.items() if tensor is not None}


def describe_affine(weight: AffineWeight) -> Layer:
    return Layer(type="affine", bits=weight.bits, group_size=weight.group_size, has_zeros=weight.zeros is not None)
