"""`WeightFormat`, which describes a weight matrix without its values.

N counts output channels (rows) and K input channels (columns).
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

import torch

from nybble_kernels import trellis
from nybble_kernels.packing import BLOCK, WIDTHS, ceil_div, packed_bytes

WeightType = Literal["affine", "codebook", "trellis", "superblock", "superblock_codebook", "dense"]

SUPERBLOCK = 256  # inputs whose groups share the fp16 scale of a `SuperblockWeight`

# The (type, bits, group_size, has_zeros) for which there are kernels, by the name of GGUF's block type.
_SUPERBLOCK_FIELDS = {
    "Q2_K": ("superblock", 2, 16, True),
    "Q3_K": ("superblock", 3, 16, False),
    "Q4_K": ("superblock", 4, 32, True),
    "Q5_K": ("superblock", 5, 32, True),
    "Q6_K": ("superblock", 6, 16, False),
    "IQ4_XS": ("superblock_codebook", 4, 32, False),
}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """The type and shape of one of the tensors that hold a weight."""

    dtype: torch.dtype
    shape: tuple[int, int]
    is_per_row: bool = True  # False for a table that all rows share

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    """The type, width and group size of a weight matrix, from which its tensors and its size follow.

    Making one that no kernel takes raises ValueError.
    """

    type: WeightType = "affine"
    bits: int  # of one code, or of one dense value
    group_size: int = 1  # consecutive inputs that share a scale. The last group of a row may be short.
    has_zeros: bool = False  # whether an affine weight stores zero points, or a superblock weight minimums
    weights_per_code: int = 1  # in an entry of a codebook

    def __post_init__(self) -> None:
        if self.type not in get_args(WeightType):
            raise ValueError(f"type is {self.type!r}, not one of {get_args(WeightType)}")
        widths = {"dense": (16, 32), "trellis": tuple(trellis.CODES)}.get(self.type, WIDTHS)
        if self.bits not in widths:
            raise ValueError(f"bits is {self.bits}, not one of {widths}")
        fields = self.type, self.bits, self.group_size, self.has_zeros
        if self.has_superblocks and fields not in _SUPERBLOCK_FIELDS.values():
            raise ValueError(f"its width, group size and minimums are those of none of {', '.join(_SUPERBLOCK_FIELDS)}")
        if self.has_zeros and self.type not in ("affine", "superblock"):
            raise ValueError(f"a {self.type} weight has no zero points")
        entry_sizes = (1, 2) if self.type == "codebook" else (1,)
        if self.weights_per_code not in entry_sizes:
            raise ValueError(f"weights_per_code is {self.weights_per_code}, not one of {entry_sizes}")
        step = trellis.GROUP_STEP if self.type == "trellis" else smallest_group_size(self.weights_per_code)
        if self.type != "dense" and (not 0 < self.group_size < 2**31 or self.group_size % step):
            raise ValueError(f"group_size is {self.group_size}, not a positive multiple of {step} below 2 ** 31")

    @property
    def has_superblocks(self) -> bool:
        """Whether its scales have two levels, as `SuperblockWeight` says."""
        return self.type in ("superblock", "superblock_codebook")

    @property
    def widened(self) -> "WeightFormat":
        """The format with the same codes and one level of scales, whose size a GPU's layout has."""
        if not self.has_superblocks:
            return self
        return replace(self, type="affine" if self.type == "superblock" else "codebook")

    @property
    def column_step(self) -> int:
        """Columns can be cut at multiples of this, where both a group and a run of packed codes end.

        A trellis weight's groups are long, so a cut may split one.
        """
        if self.type == "dense":
            return 1
        if self.type == "trellis":
            return trellis.GROUP_STEP
        if self.has_superblocks:
            return SUPERBLOCK
        return math.lcm(self.group_size, BLOCK * self.weights_per_code)

    def tensor_specs(self, shape: tuple[int, int]) -> dict[str, TensorSpec]:
        """The tensors of an [N, K] matrix, by the names that they have in its weight type and in a checkpoint."""
        num_rows, num_inputs = shape
        if self.type == "dense":  # bf16 may stand in for fp16
            return {"values": TensorSpec(torch.float16 if self.bits == 16 else torch.float32, shape)}
        code_bytes = packed_bytes(ceil_div(num_inputs, self.weights_per_code), self.bits)
        per_group = TensorSpec(torch.float16, (num_rows, ceil_div(num_inputs, self.group_size)))
        specs = {"codes": TensorSpec(torch.uint8, (num_rows, code_bytes)), "scales": per_group}
        if self.has_superblocks:
            specs["scales"] = TensorSpec(torch.float16, (num_rows, ceil_div(num_inputs, SUPERBLOCK)))
            specs["multipliers"] = TensorSpec(torch.int8, per_group.shape)
            if self.has_zeros:
                specs["min_scales"] = specs["scales"]
                specs["min_multipliers"] = specs["multipliers"]
        elif self.has_zeros:
            specs["zeros"] = per_group
        if self.type in ("codebook", "superblock_codebook"):
            specs["table"] = TensorSpec(torch.float32, (2**self.bits, self.weights_per_code), is_per_row=False)
        return specs

    def nbytes(self, shape: tuple[int, int]) -> int:
        """The size of an [N, K] matrix."""
        return sum(spec.nbytes for spec in self.tensor_specs(shape).values())


def smallest_group_size(weights_per_code: int) -> int:
    """The kernels take groups of any multiple of this many weights: half a block of codes, or a whole one of pairs."""
    return BLOCK // 2 if weights_per_code == 1 else BLOCK * weights_per_code


SUPERBLOCK_FORMATS = {
    name: WeightFormat(type=cast(WeightType, weight_type), bits=bits, group_size=group_size, has_zeros=has_zeros)
    for name, (weight_type, bits, group_size, has_zeros) in _SUPERBLOCK_FIELDS.items()
}
