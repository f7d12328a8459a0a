"""The weight types that kernels see. N counts output channels (rows) and K input channels (columns)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from nybble_kernels.packing import BLOCK, WIDTHS, ceil_div, packed_bytes, unpack_codes


@dataclass(frozen=True, slots=True)
class DenseWeight:
    values: Tensor  # [N, K] fp16, bf16 or fp32

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def kind(self) -> object:
        """Weights of equal kind can be stacked."""
        return self.values.dtype

    def rows(self, index: slice | Tensor) -> "DenseWeight":
        return DenseWeight(self.values[index])

    def to(self, device: torch.device) -> "DenseWeight":
        return DenseWeight(self.values.to(device))

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True, slots=True, kw_only=True)
class _PackedWeight:
    """Integer codes with a scale for each group of inputs. The last group may be short."""

    _PER_ROW: ClassVar[tuple[str, ...]] = ("codes", "scales")  # the fields whose first axis is N

    codes: Tensor  # [N, packed_bytes(num_codes, bits)] uint8, laid out as packing.py says
    scales: Tensor  # [N, G] fp16
    bits: int  # of one code
    group_size: int
    num_inputs: int

    def __post_init__(self) -> None:
        # Native code trusts these shapes, so they are checked where a weight is made.
        if self.bits not in WIDTHS:
            raise ValueError(f"bits is {self.bits}, not one of {WIDTHS}")
        step = BLOCK * self.weights_per_code
        if self.group_size <= 0 or self.group_size % step:
            raise ValueError(f"group_size is {self.group_size}, not a positive multiple of {step}")
        for name, tensor in self._per_row().items():
            dtype, width = torch.float16, ceil_div(self.num_inputs, self.group_size)
            if name == "codes":
                dtype, width = torch.uint8, packed_bytes(self.num_codes, self.bits)
            if tensor.dtype != dtype or tensor.shape != (len(self.codes), width):
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} [N, {width}]")

    @property
    def weights_per_code(self) -> int:
        return 1

    @property
    def num_codes(self) -> int:
        return ceil_div(self.num_inputs, self.weights_per_code)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.num_inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._per_row().values())

    def rows(self, index: slice | Tensor) -> Self:
        return self._with({name: tensor[index] for name, tensor in self._per_row().items()})

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return self._with({name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)})

    def unpack(self) -> Tensor:
        """[N, num_codes] uint8."""
        return unpack_codes(self.codes, self.bits, self.num_codes)

    def _per_row(self) -> dict[str, Tensor]:
        return {name: tensor for name in self._PER_ROW if (tensor := getattr(self, name)) is not None}

    def _with(self, tensors: dict[str, Any]) -> Self:
        return replace(self, **tensors)

    def _per_input(self, per_group: Tensor) -> Tensor:
        repeats = min(self.group_size, self.num_inputs)
        return per_group.float().repeat_interleave(repeats, dim=1)[:, : self.num_inputs]


@dataclass(frozen=True, slots=True, kw_only=True)
class AffineWeight(_PackedWeight):
    """w[n, k] = scales[n, g] * (code[n, k] - zeros[n, g]), where g = k // group_size."""

    _PER_ROW = ("codes", "scales", "zeros")

    zeros: Tensor | None  # [N, G] fp16, and may be fractional; None means 2 ** (bits - 1)

    @property
    def kind(self) -> object:
        return "affine", self.bits, self.group_size, self.zeros is None

    def dequantize(self) -> Tensor:
        """[N, K] fp32."""
        values = self.unpack().float()
        values -= 2 ** (self.bits - 1) if self.zeros is None else self._per_input(self.zeros)
        return values.mul_(self._per_input(self.scales))


@dataclass(frozen=True, slots=True, kw_only=True)
class CodebookWeight(_PackedWeight):
    """w[n, k] = scales[n, k // group_size] * table[code[n, k // p], k % p], for entries of p = 1 or 2 weights.

    A grid of pairs at 4 bits a weight thus has 8-bit codes.
    """

    table: Tensor  # [2 ** bits, p] fp32

    def __post_init__(self) -> None:
        if self.table.dtype != torch.float32 or self.table.shape not in ((2**self.bits, 1), (2**self.bits, 2)):
            raise ValueError(f"table is {self.table.dtype} {list(self.table.shape)}, not fp32 [2 ** bits, 1 or 2]")
        _PackedWeight.__post_init__(self)

    @property
    def weights_per_code(self) -> int:
        return self.table.shape[1]

    @property
    def kind(self) -> object:
        return "codebook", self.bits, self.group_size, self.table.tolist()

    def dequantize(self) -> Tensor:
        return self.table[self.unpack().int()].flatten(1)[:, : self.num_inputs] * self._per_input(self.scales)


Weight = DenseWeight | AffineWeight | CodebookWeight


def stack_rows(weights: Sequence[Weight]) -> Weight:
    """Join weights of one kind and one K along N."""
    first = weights[0]
    if len(weights) == 1:
        return first
    assert all(w.kind == first.kind and w.shape[1] == first.shape[1] for w in weights)

    def join(field: str) -> Tensor:
        return torch.cat([getattr(w, field) for w in weights])

    if isinstance(first, DenseWeight):
        return DenseWeight(join("values"))
    return first._with({name: join(name) for name in first._per_row()})
