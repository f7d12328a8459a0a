"""How another tool groups a matrix's codes, and how the kernels will.

Kernels want whole groups of 32 codes that lie side by side. Scattered groups are sorted, and groups of another
size are padded; the layer's input transform then gathers the inputs to match, with zeros for the padding.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import WIDTHS, round_up
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import WeightFormat, smallest_group_size
from nybble_model.errors import damaged
from nybble_model.planning.sizes import matrix_size


@dataclass(frozen=True, kw_only=True, eq=False)
class Grouping:
    """How a matrix is stored, which is all that decides its size in memory."""

    shape: tuple[int, int]
    bits: int  # of one code, 1 to 8
    group_size: int  # any; the last group may be short
    has_zeros: bool = False
    is_codebook: bool = False
    weights_per_code: int = 1
    hadamard: int = 1  # the stored matrix is padded to whole blocks
    order: Tensor | None = None  # [K]: the inputs sorted by group, if that is not their own order

    @property
    def num_stored(self) -> int:
        return round_up(self.shape[1], self.hadamard)

    @cached_property
    def kernel_format(self) -> WeightFormat:
        """The smallest format of the kernels that holds these codes."""
        return WeightFormat(
            type="codebook" if self.is_codebook else "affine",
            bits=min(width for width in WIDTHS if width >= self.bits),
            group_size=round_up(min(self.group_size, self.num_stored), smallest_group_size(self.weights_per_code)),
            has_zeros=self.has_zeros,
            weights_per_code=self.weights_per_code,
        )

    @property
    def has_one_group(self) -> bool:
        return self.group_size >= self.num_stored

    @property
    def is_padded(self) -> bool:
        return not self.has_one_group and self.kernel_format.group_size != self.group_size

    @cached_property
    def sources(self) -> Tensor | None:
        """The stored column of each of the kernel's, or -1 for padding. None if they are the same."""
        if not self.is_padded:
            return self.order
        columns = torch.arange(self.num_stored) if self.order is None else self.order
        num_missing, num_added = -len(columns) % self.group_size, self.kernel_format.group_size - self.group_size
        groups = pad(pad(columns, (0, num_missing), value=-1).view(-1, self.group_size), (0, num_added), value=-1)
        return groups.flatten()[: groups.numel() - num_missing - num_added]

    @cached_property
    def transform(self) -> InputTransform | None:
        gather = self.sources
        if self.num_stored > self.shape[1]:
            gather = pad(torch.arange(self.shape[1]), (0, self.num_stored - self.shape[1]), value=-1)
        if gather is None and self.hadamard == 1:
            return None
        return InputTransform(gather=None if gather is None else gather.int(), hadamard=self.hadamard)

    @property
    def nbytes(self) -> int:
        return matrix_size(self.shape, self.kernel_format, self.transform).nbytes

    @property
    def column_step(self) -> int:
        """Every part of a row that is one group gets a copy of its scale."""
        step = math.gcd(self.kernel_format.group_size, 128) if self.has_one_group else self.kernel_format.column_step
        return math.lcm(step, self.hadamard)


def group_order(module: str, group_index: Tensor, group_size: int) -> Tensor | None:
    """From each input's group, as act-order checkpoints store it, to a Grouping's `order`."""
    plain = torch.arange(len(group_index)) // group_size
    if torch.equal(group_index.long(), plain):
        return None
    groups, order = group_index.long().sort(stable=True)
    if not torch.equal(groups, plain):
        raise damaged(module, f"its g_idx does not put its inputs into groups of {group_size}")
    return order


@cache
def some_order(num_inputs: int) -> Tensor:
    """Stands in for an act-order permutation when there are no weights to read it from."""
    return torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0))
