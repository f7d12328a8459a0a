"""The weight types that kernels see.

N counts output channels (rows) and K input channels (columns). G counts the groups of a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from nybble_kernels import trellis
from nybble_kernels.packing import BLOCK, ceil_div, packed_bytes, unpack_codes
from nybble_kernels.weight_format import SUPERBLOCK, TensorSpec, WeightFormat

ALL = slice(None)


@dataclass(frozen=True, slots=True)
class DenseWeight:
    """An unquantized weight matrix."""

    values: Tensor  # [N, K] fp16, bf16 or fp32

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(type="dense", bits=8 * self.values.itemsize)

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

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that the format names."""
        return {"values": self.values}

    def row_tensor_names(self) -> list[str]:
        """Those of its tensors that have a row for each output channel."""
        return ["values"]

    def rows(self, index: slice | Tensor) -> "DenseWeight":
        """The weight of some output channels."""
        return DenseWeight(self.values[index])

    def to(self, device: torch.device) -> "DenseWeight":
        """The same weight on a device."""
        return DenseWeight(self.values.to(device))

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        return self.values.float()


@dataclass(frozen=True, slots=True, kw_only=True)
class _PackedWeight:
    """Bit-packed integer codes, with a scale for each group of inputs."""

    codes: Tensor  # [N, packed_bytes(num_codes, bits)] uint8, laid out as packing.py says
    scales: Tensor  # [N, G] fp16
    bits: int  # of one code
    group_size: int
    num_inputs: int

    def __post_init__(self) -> None:
        # Native code trusts these shapes, so they are checked where a weight is made.
        for name, spec in self._specs().items():
            tensor = getattr(self, name)
            if tensor.dtype != spec.dtype or tensor.shape != spec.shape:
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {spec.dtype} {list(spec.shape)}")

    @property
    def format(self) -> WeightFormat:
        raise NotImplementedError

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
        """The size of the rows, without a table that they share."""
        return sum(spec.nbytes for spec in self._specs().values() if spec.is_per_row)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that the format names."""
        return {name: getattr(self, name) for name in self._specs()}

    def row_tensor_names(self) -> list[str]:
        """Those of its tensors that have a row for each output channel."""
        return [name for name, spec in self._specs().items() if spec.is_per_row]

    def rows(self, index: slice | Tensor) -> Self:
        """The weight of some output channels."""
        tensors = self.tensors()
        for name in self.row_tensor_names():
            tensors[name] = tensors[name][index]
        return cast(Self, build_weight(self.format, tensors, self.num_inputs))

    def to(self, device: torch.device) -> Self:
        """The same weight on a device."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return cast(Self, build_weight(self.format, tensors, self.num_inputs))

    def unpack(self) -> Tensor:
        """The codes, as [N, num_codes] uint8."""
        return unpack_codes(self.codes, self.bits, self.num_codes)

    def group_scales(self) -> Tensor:
        """The scale of each group, as [N, G] fp32."""
        return self.scales.float()

    def _specs(self) -> dict[str, TensorSpec]:
        return self.format.tensor_specs(self.shape)

    def _by_group(self, per_input: Tensor) -> Tensor:
        """[N, K] as [N, G, group_size], with a short last group padded."""
        group_size = min(self.group_size, self.num_inputs)
        num_missing = -self.num_inputs % group_size
        if num_missing:
            per_input = torch.nn.functional.pad(per_input, (0, num_missing))
        return torch.unflatten(per_input, 1, (-1, group_size))

    def _scaled(self, groups: Tensor) -> Tensor:
        """[N, K] fp32: the result of `_by_group`, which is used up, times the scales."""
        values = groups.mul_(self.group_scales()[..., None])
        return values.flatten(1)[:, : self.num_inputs].contiguous()


@dataclass(frozen=True, slots=True, kw_only=True)
class AffineWeight(_PackedWeight):
    """A weight matrix quantized to evenly spaced levels.

    w[n, k] = scales[n, g] * (code[n, k] - zeros[n, g]), where g = k // group_size.
    """

    zeros: Tensor | None  # [N, G] fp16, and may be fractional; None means 2 ** (bits - 1)

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(bits=self.bits, group_size=self.group_size, has_zeros=self.zeros is not None)

    @property
    def kind(self) -> object:
        """Weights of equal kind can be stacked."""
        return self.format

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        groups = self._by_group(self.unpack()).float()
        if self.zeros is None:
            groups -= 2 ** (self.bits - 1)
        else:
            groups -= self.zeros.float()[..., None]
        return self._scaled(groups)


@dataclass(frozen=True, slots=True, kw_only=True)
class CodebookWeight(_PackedWeight):
    """A weight matrix quantized to the entries of a lookup table, each of p = 1 or 2 weights.

    w[n, k] = scales[n, k // group_size] * table[code[n, k // p], k % p]. Pairs at 4 bits a weight have 8-bit codes.
    """

    table: Tensor  # [2 ** bits, p] fp32

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(
            type="codebook", bits=self.bits, group_size=self.group_size, weights_per_code=self.weights_per_code
        )

    @property
    def weights_per_code(self) -> int:
        return self.table.shape[-1]

    @property
    def kind(self) -> object:
        """Weights of equal kind can be stacked."""
        return self.format, self.table.tolist()

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        entries = self.table[self.unpack().int()]  # [N, num_codes, p]
        return self._scaled(self._by_group(entries.flatten(1)[:, : self.num_inputs]))


@dataclass(frozen=True, slots=True, kw_only=True)
class TrellisWeight(_PackedWeight):
    """A weight matrix whose codes are the symbols of a trellis code, which trellis.py turns into values.

    w[n, k] = scales[n, k // group_size] * value(code[n, k], code[n, k - 8], code[n, k - 16], code[n, k - 24]).
    """

    # The packed block of 32 codes before the first column, in columns that were cut from the middle of a matrix.
    # None means zeros, as at the start of a row. It is never in a checkpoint.
    history: Tensor | None = None

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(type="trellis", bits=self.bits, group_size=self.group_size)

    @property
    def code(self) -> trellis.TrellisCode:
        return trellis.CODES[self.bits]

    @property
    def kind(self) -> object:
        """Weights of equal kind can be stacked."""
        return self.format, self.history is None

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        history = None if self.history is None else unpack_codes(self.history, self.bits, BLOCK)
        return self._scaled(self._by_group(self.code.decode(self.unpack(), history)))

    def _specs(self) -> dict[str, TensorSpec]:
        specs = self.format.tensor_specs(self.shape)
        if self.history is not None:
            specs["history"] = TensorSpec(torch.uint8, (len(self.codes), packed_bytes(BLOCK, self.bits)))
        return specs


@dataclass(frozen=True, slots=True, kw_only=True)
class SuperblockWeight(_PackedWeight):
    """A weight matrix with two levels of scales, which holds GGUF's K types and IQ4_XS exactly.

    w[n, k] = scales[n, s] * multipliers[n, g] * level - min_scales[n, s] * min_multipliers[n, g],
    where s = k // SUPERBLOCK and g = k // group_size. K is a multiple of SUPERBLOCK, and `scales` is [N, S].
    The level is table[code] with a table, the code itself with minimums, and otherwise code - 2 ** (bits - 1).
    """

    multipliers: Tensor  # [N, G] int8
    min_scales: Tensor | None = None  # [N, S] fp16
    min_multipliers: Tensor | None = None  # [N, G] int8
    table: Tensor | None = None  # [2 ** bits, 1] fp32

    def __post_init__(self) -> None:
        if self.num_inputs % SUPERBLOCK:
            raise ValueError(f"num_inputs is {self.num_inputs}, not a multiple of {SUPERBLOCK}")
        _PackedWeight.__post_init__(self)

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(
            type="superblock" if self.table is None else "superblock_codebook",
            bits=self.bits,
            group_size=self.group_size,
            has_zeros=self.min_scales is not None,
        )

    @property
    def kind(self) -> object:
        """Weights of equal kind can be stacked."""
        return self.format, None if self.table is None else self.table.tolist()

    def group_scales(self) -> Tensor:
        """The scale of each group, as [N, G] fp32, which holds it exactly."""
        return self._per_group(self.scales, self.multipliers)

    def group_minimums(self) -> Tensor | None:
        """What each group subtracts from its weights, as [N, G] fp32."""
        if self.min_scales is None or self.min_multipliers is None:
            return None
        return self._per_group(self.min_scales, self.min_multipliers)

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        codes = self._by_group(self.unpack())
        minimums = self.group_minimums()
        if minimums is not None:
            values = self._scaled(codes.float())
            return self._by_group(values).sub_(minimums[..., None]).flatten(1)
        if self.table is not None:
            return self._scaled(self.table[:, 0][codes.int()])
        return self._scaled(codes.float().sub_(2 ** (self.bits - 1)))

    def _per_group(self, scales: Tensor, multipliers: Tensor) -> Tensor:
        return scales.float().repeat_interleave(SUPERBLOCK // self.group_size, dim=1) * multipliers


PackedWeight = AffineWeight | CodebookWeight | TrellisWeight | SuperblockWeight
Weight = DenseWeight | PackedWeight


def build_weight(weight_format: WeightFormat, tensors: Mapping[str, Tensor], num_inputs: int) -> Weight:
    """The weight of that format that holds these tensors. Raises ValueError if they do not fit."""
    if weight_format.type == "dense":
        return DenseWeight(tensors["values"])
    codes, scales = tensors["codes"], tensors["scales"]
    sizes = {"bits": weight_format.bits, "group_size": weight_format.group_size, "num_inputs": num_inputs}
    if weight_format.type == "codebook":
        return CodebookWeight(codes=codes, scales=scales, table=tensors["table"], **sizes)
    if weight_format.type == "trellis":
        return TrellisWeight(codes=codes, scales=scales, history=tensors.get("history"), **sizes)
    if weight_format.has_superblocks:
        return SuperblockWeight(
            codes=codes,
            scales=scales,
            multipliers=tensors["multipliers"],
            min_scales=tensors["min_scales"] if weight_format.has_zeros else None,
            min_multipliers=tensors["min_multipliers"] if weight_format.has_zeros else None,
            table=tensors["table"] if weight_format.type == "superblock_codebook" else None,
            **sizes,
        )
    zeros = tensors["zeros"] if weight_format.has_zeros else None
    return AffineWeight(codes=codes, scales=scales, zeros=zeros, **sizes)


def stack_rows(weights: Sequence[Weight]) -> Weight:
    """Join weights of one kind and one K along N."""
    first = weights[0]
    if len(weights) == 1:
        return first
    assert all(weight.kind == first.kind and weight.shape[1] == first.shape[1] for weight in weights)
    tensors = first.tensors()
    for name in first.row_tensor_names():
        tensors[name] = torch.cat([getattr(weight, name) for weight in weights])
    return build_weight(first.format, tensors, first.shape[1])
