"""The weight types that kernels see. N counts output channels (rows) and K input channels (columns)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
class AffineWeight:
    """w[n, k] = scales[n, g] * (code[n, k] - zeros[n, g]), where g = k // group_size.

    The last group may be short. Zeros may be fractional; without them every zero is 2 ** (bits - 1).
    """

    codes: Tensor  # [N, packed_bytes(K, bits)] uint8, laid out as packing.py says
    scales: Tensor  # [N, G] fp16
    zeros: Tensor | None  # [N, G] fp16
    bits: int
    group_size: int
    num_inputs: int

    def __post_init__(self) -> None:
        # Native code trusts these shapes, so they are checked where a weight is made.
        if self.bits not in WIDTHS:
            raise ValueError(f"bits is {self.bits}, not one of {WIDTHS}")
        if self.group_size <= 0 or self.group_size % BLOCK:
            raise ValueError(f"group_size is {self.group_size}, not a positive multiple of {BLOCK}")
        num_groups = ceil_div(self.num_inputs, self.group_size)
        for name, tensor, dtype, width in (
            ("codes", self.codes, torch.uint8, packed_bytes(self.num_inputs, self.bits)),
            ("scales", self.scales, torch.float16, num_groups),
            ("zeros", self.zeros, torch.float16, num_groups),
        ):
            expected = (len(self.codes), width)
            if tensor is not None and (tensor.dtype != dtype or tensor.shape != expected):
                raise ValueError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, not {dtype} {expected}")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.num_inputs

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes * (1 if self.zeros is None else 2)

    @property
    def kind(self) -> object:
        return self.bits, self.group_size, self.zeros is None

    def rows(self, index: slice | Tensor) -> "AffineWeight":
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def to(self, device: torch.device) -> "AffineWeight":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=zeros)

    def unpack(self) -> Tensor:
        """[N, K] uint8."""
        return unpack_codes(self.codes, self.bits, self.num_inputs)

    def dequantize(self) -> Tensor:
        """[N, K] fp32."""
        values = self.unpack().float()
        values -= 2 ** (self.bits - 1) if self.zeros is None else self._per_input(self.zeros)
        return values.mul_(self._per_input(self.scales))

    def _per_input(self, per_group: Tensor) -> Tensor:
        repeats = min(self.group_size, self.num_inputs)
        return per_group.float().repeat_interleave(repeats, dim=1)[:, : self.num_inputs]


Weight = DenseWeight | AffineWeight


def stack_rows(weights: Sequence[Weight]) -> Weight:
    """Join weights of one kind and one K along N."""
    first = weights[0]
    assert all(w.kind == first.kind and w.shape[1] == first.shape[1] for w in weights)
    if len(weights) == 1:
        return first

    def join(field: str) -> Tensor:
        return torch.cat([getattr(w, field) for w in weights])

    if isinstance(first, DenseWeight):
        return DenseWeight(join("values"))
    zeros = None if first.zeros is None else join("zeros")
    return replace(first, codes=join("codes"), scales=join("scales"), zeros=zeros)
