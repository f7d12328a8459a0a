"""The quantization groups of another tool's matrix, and the kernels' format that holds them.

Kernels want groups of a multiple of 16 codes that lie side by side. Scattered groups are sorted, and groups of another
size are padded; the layer's input transform then gathers the inputs to match, with zeros for the padding.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import BLOCK, WIDTHS, round_up
from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat, smallest_group_size
from nybble_model.errors import damaged
from nybble_model.planning.sizes import matrix_size

_ROW_CUT_STEP = 128  # the widest spacing of the cuts in a row that is a single group


@dataclass(frozen=True, kw_only=True, eq=False)
class Grouping:
    """The width and groups of a matrix as another tool stores it, which decide its size in memory."""

    shape: tuple[int, int]
    bits: int  # of one code, 1 to 8
    group_size: int  # any; the last group may be short
    has_zeros: bool = False
    is_codebook: bool = False
    weights_per_code: int = 1
    hadamard: int = 1  # the stored matrix is padded to a multiple of this many columns
    order: Tensor | None = None  # [K]: the inputs sorted by group, if that is not their own order

    @property
    def num_stored(self) -> int:
        """The number of columns in the file."""
        return round_up(self.shape[1], self.hadamard)

    @cached_property
    def kernel_format(self) -> WeightFormat:
        """The smallest format of the kernels that holds these codes."""
        return WeightFormat(
            type="codebook" if self.is_codebook else "affine",
            bits=min(width for width in WIDTHS if width >= self.bits),
            group_size=self._kernel_group_size(),
            has_zeros=self.has_zeros,
            weights_per_code=self.weights_per_code,
        )

    @property
    def has_one_group(self) -> bool:
        """Whether each row has a single scale."""
        return self.group_size >= self.num_stored

    @property
    def is_padded(self) -> bool:
        """Whether the kernels' groups are larger than the stored ones."""
        return not self.has_one_group and self.kernel_format.group_size != self.group_size

    @cached_property
    def sources(self) -> Tensor | None:
        """The stored column of each of the kernel's, or -1 for padding. None if they are the same."""
        if not self.is_padded:
            return self.order
        columns = torch.arange(self.num_stored) if self.order is None else self.order
        num_missing = -len(columns) % self.group_size  # from the last group
        num_added = self.kernel_format.group_size - self.group_size  # to each group
        groups = pad(columns, (0, num_missing), value=-1).view(-1, self.group_size)
        padded = pad(groups, (0, num_added), value=-1).flatten()
        return padded[: len(padded) - num_missing - num_added]  # the last group may stay short

    @cached_property
    def transform(self) -> InputTransform | None:
        """The input transform that brings the layer's inputs to the kernel's columns."""
        num_inputs = self.shape[1]
        gather = self.sources
        if self.num_stored > num_inputs:
            gather = pad(torch.arange(num_inputs), (0, self.num_stored - num_inputs), value=-1)
        if gather is not None:
            return InputTransform(gather=gather.int(), hadamard=self.hadamard)
        if self.hadamard > 1:
            return InputTransform(hadamard=self.hadamard)
        return None

    @property
    def nbytes(self) -> int:
        """The size of the matrix as the kernels take it."""
        return matrix_size(self.shape, self.kernel_format, self.transform).nbytes

    @property
    def is_trellis(self) -> bool:
        """Never: no other tool writes our trellis code."""
        return False

    @property
    def column_step(self) -> int:
        """Columns can be cut at multiples of this."""
        step = self.kernel_format.column_step
        if self.has_one_group:  # every part of such a row gets a copy of its scale
            step = math.gcd(step, _ROW_CUT_STEP)
        return math.lcm(step, self.hadamard)

    def whole_blocks(self, num_columns: int) -> int:
        """That many columns, rounded up to whole blocks of codes. Such groups are the fastest for the kernels."""
        return round_up(num_columns, BLOCK * self.weights_per_code)

    def _kernel_group_size(self) -> int:
        if self.has_one_group:
            return self.whole_blocks(self.num_stored)
        smallest = smallest_group_size(self.weights_per_code)
        if self.group_size < smallest:
            return smallest
        if self.group_size % smallest == 0:
            return self.group_size
        return self.whole_blocks(self.group_size)


def group_order(module: str, group_index: Tensor, group_size: int) -> Tensor | None:
    """A Grouping's `order`, from each input's group as act-order checkpoints store it."""
    in_order = torch.arange(len(group_index)) // group_size
    if torch.equal(group_index.long(), in_order):
        return None
    groups, order = group_index.long().sort(stable=True)
    if not torch.equal(groups, in_order):
        raise damaged(module, f"its g_idx does not put its inputs into groups of {group_size}")
    return order


@cache
def some_order(num_inputs: int) -> Tensor:
    """A permutation that stands in for an act-order one when there are no weights to read it from."""
    return torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0))
