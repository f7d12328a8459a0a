"""Our own format. docs/format.md specifies it."""

import math

import torch
from torch import Tensor

from nybble_kernels.packing import BLOCK, WIDTHS, ceil_div, packed_bytes
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight, CodebookWeight
from nybble_model.errors import damaged
from nybble_model.formats.lazy import ALL
from nybble_model.planning.sizes import transform_bytes
from nybble_model.storage.manifest import Layer, TransformRecord
from nybble_model.storage.tensor_store import TensorStore
from nybble_model.storage.weight_files import StoredTensor

QUANT_METHOD = "nybble"


class LazyPacked:
    def __init__(self, store: TensorStore, layer: Layer, module: str, shape: tuple[int, int]) -> None:
        def find(field: str, dtype: torch.dtype, *shape: int) -> StoredTensor:
            return store.find(f"{module}.{field}", shape, (dtype,))

        self.shape, self._layer = shape, layer
        record = layer.transform
        self._width = width = record.gathered_width or shape[1] if record else shape[1]
        self.transform = None
        try:
            is_affine = layer.type == "affine"
            misplaced = layer.weights_per_code > 1 if is_affine else layer.has_zeros
            if misplaced or layer.bits not in WIDTHS or layer.group_size % (BLOCK * layer.weights_per_code):
                raise ValueError(f"no kernel takes {layer}")
            if record:
                gather = find("gather", torch.int32, width).read() if record.gathered_width else None
                scale = find("input_scale", torch.float32, width).read() if record.has_scale else None
                self.transform = InputTransform(gather=gather, scale=scale, hadamard=record.hadamard)
                if gather is not None and not torch.equal(
                    gather[gather != -1].sort().values, torch.arange(shape[1]).int()
                ):
                    raise ValueError("its gather does not take each input once")
                if width % record.hadamard:
                    raise ValueError("its width is no whole number of Hadamard blocks")
        except ValueError as error:
            raise damaged(module, str(error)) from None

        per_group = (shape[0], ceil_div(width, layer.group_size))
        self._codes = find("codes", torch.uint8, shape[0], self._code_bytes(width))
        self._scales = find("scales", torch.float16, *per_group)
        self._zeros = find("zeros", torch.float16, *per_group) if layer.has_zeros else None
        self._table = None if is_affine else find("table", torch.float32, 2**layer.bits, layer.weights_per_code)
        self.nbytes = sum(tensor.nbytes for tensor in (self._codes, self._scales, self._zeros, self._table) if tensor)
        self.nbytes += transform_bytes(self.transform)
        self.column_step = math.lcm(layer.group_size, record.hadamard if record else 1)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> AffineWeight | CodebookWeight:
        bits, group_size = self._layer.bits, self._layer.group_size
        start, stop, _ = columns.indices(self._width)
        assert start % group_size == 0
        groups = slice(start // group_size, ceil_div(stop, group_size))
        codes = self._codes.read(rows, slice(self._code_bytes(start), self._code_bytes(stop)))
        scales = self._scales.read(rows, groups)
        sizes = {"bits": bits, "group_size": group_size, "num_inputs": stop - start}
        if self._table:
            return CodebookWeight(codes=codes, scales=scales, table=self._table.read(), **sizes)
        zeros = self._zeros.read(rows, groups) if self._zeros else None
        return AffineWeight(codes=codes, scales=scales, zeros=zeros, **sizes)

    def _code_bytes(self, num_inputs: int) -> int:
        return packed_bytes(ceil_div(num_inputs, self._layer.weights_per_code), self._layer.bits)


def store_packed(
    module: str, weight: AffineWeight | CodebookWeight, transform: InputTransform | None = None
) -> tuple[Layer, dict[str, Tensor]]:
    """The manifest's entry for a matrix, and its tensors."""
    is_affine = isinstance(weight, AffineWeight)
    fields = {name: getattr(weight, name, None) for name in ("codes", "scales", "zeros", "table")}
    record = None
    if transform:
        fields |= {"gather": transform.gather, "input_scale": transform.scale}
        width = None if transform.gather is None else len(transform.gather)
        record = TransformRecord(
            gathered_width=width, has_scale=transform.scale is not None, hadamard=transform.hadamard
        )
    layer = Layer(
        type="affine" if is_affine else "codebook",
        bits=weight.bits,
        group_size=weight.group_size,
        has_zeros=fields["zeros"] is not None,
        weights_per_code=weight.weights_per_code,
        transform=record,
    )
    return layer, {f"{module}.{field}": tensor for field, tensor in fields.items() if tensor is not None}
