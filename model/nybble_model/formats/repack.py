"""From another tool's codes, scales and zeros to the weight types of the kernels. No code is ever rounded again.

Kernels want whole groups of 32 codes that lie side by side. Scattered groups are sorted, and groups of another
size are padded; the layer's input transform then gathers the inputs to match, with zeros for the padding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import BLOCK, WIDTHS, ceil_div, pack_codes, packed_bytes, unpack_codes
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight, CodebookWeight
from nybble_model.errors import damaged
from nybble_model.formats.lazy import ALL
from nybble_model.formats.tensors import StoredTensor
from nybble_model.sizes import packed_size

Rows = Callable[[slice], Tensor]  # reads those output rows of something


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
        return _round_up(self.shape[1], self.hadamard)

    @property
    def kernel_bits(self) -> int:
        return min(width for width in WIDTHS if width >= self.bits)

    @property
    def kernel_group_size(self) -> int:
        return _round_up(min(self.group_size, self.num_stored), BLOCK * self.weights_per_code)

    @property
    def has_one_group(self) -> bool:
        return self.group_size >= self.num_stored

    @property
    def is_padded(self) -> bool:
        return not self.has_one_group and self.kernel_group_size != self.group_size

    @cached_property
    def sources(self) -> Tensor | None:
        """The stored column of each of the kernel's, or -1 for padding. None if they are the same."""
        if not self.is_padded:
            return self.order
        columns = torch.arange(self.num_stored) if self.order is None else self.order
        num_missing, num_added = -len(columns) % self.group_size, self.kernel_group_size - self.group_size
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
        return packed_size(
            self.shape,
            self.kernel_bits,
            self.kernel_group_size,
            has_zeros=self.has_zeros,
            is_codebook=self.is_codebook,
            weights_per_code=self.weights_per_code,
            transform=self.transform,
        ).nbytes

    @property
    def column_step(self) -> int:
        """Every part of a row that is one group gets a copy of its scale."""
        step = math.gcd(self.kernel_group_size, 128) if self.has_one_group else self.kernel_group_size
        return math.lcm(step, self.hadamard)


class Repacked:
    """`codes` gives little-endian bit streams in the stored order of columns, as uint8 [n, at least enough].
    `scales` and `zeros` give [n, G] of any type. With no zeros and no table, the zero is 2 ** (bits - 1).

    Kernels keep scales in fp16, so wider ones round: by at most 2 ** -11 of themselves, or for those below
    fp16's normal range, 2 ** -12 of the largest. Where the largest is itself too small or too large for that,
    a power of two moves from the scales into the table or the input scale.
    """

    def __init__(
        self,
        module: str,
        grouping: Grouping,
        *,
        codes: Rows,
        scales: Rows,
        zeros: Rows | None = None,
        table: Tensor | None = None,
        input_scale: Tensor | None = None,
        has_fp16_scales: bool = False,
    ) -> None:
        assert grouping.has_zeros == (zeros is not None) and grouping.is_codebook == (table is not None)
        self.grouping, self.shape, self.column_step = grouping, grouping.shape, grouping.column_step
        self.transform, self.nbytes = grouping.transform, grouping.nbytes
        self._module, self._codes, self._scales, self._zeros = module, codes, scales, zeros
        self._table = None if table is None else self._finite(table.float(), "table")
        # A table takes its power of two when it is read, but a transform has to be known now.
        self._gain = 1.0 if has_fp16_scales or table is not None else self._gain_for(scales(ALL))
        if input_scale is not None or self._gain != 1:
            scale = torch.ones(self.shape[1]) if input_scale is None else self._finite(input_scale, "input scales")
            gather = self.transform.gather if self.transform else None
            scale = (scale if gather is None else scale[gather]) / self._gain
            self.transform = InputTransform(gather=gather, scale=scale, hadamard=grouping.hadamard)
            self.nbytes += scale.nbytes

    def read(self, rows: slice = ALL, columns: slice = ALL) -> AffineWeight | CodebookWeight:
        grouping, sources = self.grouping, self.grouping.sources
        start, stop, _ = columns.indices(grouping.num_stored if sources is None else len(sources))
        assert start % self.column_step == 0
        bits, per_code, group_size = grouping.kernel_bits, grouping.weights_per_code, grouping.kernel_group_size
        groups = slice(start // group_size, ceil_div(stop, group_size))
        num_codes = ceil_div(stop - start, per_code)

        if sources is None and bits == grouping.bits:
            codes = _fit(self._codes(rows)[:, start // per_code * bits // 8 :], packed_bytes(num_codes, bits))
        else:
            plain = unpack(self._codes(rows), grouping.bits, grouping.num_stored)
            if sources is None:
                plain = plain[:, start:stop]
            else:  # numpy gathers bytes several times faster than torch
                plain = torch.from_numpy(plain.numpy().take(sources[start:stop].clamp(min=0).numpy(), axis=1))
            middle_moves = 0 if grouping.has_zeros else 2 ** (bits - 1) - 2 ** (grouping.bits - 1)
            codes = _pack(plain + middle_moves if middle_moves else plain, bits)

        scales = self._scales(rows)[:, groups]
        gain = self._gain if self._table is None else self._gain_for(scales)
        scales = self._finite((scales if gain == 1 else scales.float() * gain).half().contiguous(), "scales")
        group_size = (
            min(group_size, _round_up(stop - start, BLOCK * per_code)) if grouping.has_one_group else group_size
        )
        sizes = {"bits": bits, "group_size": group_size, "num_inputs": stop - start}
        if self._table is not None:
            return CodebookWeight(codes=codes, scales=scales, table=self._table / gain, **sizes)
        zeros = self._finite(self._zeros(rows)[:, groups].half().contiguous(), "zeros") if self._zeros else None
        return AffineWeight(codes=codes, scales=scales, zeros=zeros, **sizes)

    def _gain_for(self, scales: Tensor) -> float:
        """A power of two that brings the largest scale well within fp16's normal range, if it is not."""
        if scales.dtype == torch.float16 or not scales.numel():
            return 1.0
        largest = float(self._finite(scales.abs().max(), "scales"))
        if largest == 0 or 2**-13 <= largest <= 2**15:
            return 1.0
        return math.ldexp(1.0, min(100, (-8 if largest < 1 else 15) - math.frexp(largest)[1]))

    def _finite(self, values: Tensor, what: str) -> Tensor:
        if not values.isfinite().all():
            raise damaged(self._module, f"its {what} hold NaN or a value out of range")
        return values


def stream(words: Tensor) -> Tensor:
    """[n, W] integer words, each filled from its lowest bit -> the same bit streams as uint8."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(streams: Tensor, bits: int, count: int) -> Tensor:
    """Bit streams that need not end on a whole block -> [n, count] uint8."""
    streams = _fit(streams, packed_bytes(count, bits))
    if bits != 4:
        return unpack_codes(streams, bits, count)
    pairs = streams.to(torch.int16)  # the usual width, without the strided passes of the general routine
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[:, :count]


def pack(module: str, codes: Tensor, bits: int) -> Tensor:
    """[n, K] uint8 codes, from fields that had room for larger ones -> bit streams."""
    if bits < 8 and codes.numel() and int(codes.max()) >> bits:
        raise damaged(module, f"it has codes of more than {bits} bits")
    return _pack(codes, bits)


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits != 4 or codes.shape[1] % BLOCK or not codes.is_contiguous():
        return pack_codes(codes, bits)
    pairs = codes.view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def transposed(tensor: StoredTensor) -> Rows:
    return lambda rows: tensor.read(ALL, rows).T


def by_blocks(read: Callable[[], Tensor], num_rows: int, block_rows: int) -> Rows:
    """For a statistic that each run of `block_rows` rows shares."""
    return lambda rows: read().reshape(ceil_div(num_rows, block_rows), -1)[torch.arange(num_rows)[rows] // block_rows]


def flat_groups(read: Callable[[], Tensor], shape: tuple[int, int], size: int) -> Rows:
    """For a statistic of each `size` weights of the flattened matrix: the same, in groups of gcd(K, size)."""
    num_rows, width = shape
    if width % size == 0:
        return lambda rows: read().reshape(num_rows, -1)[rows]
    starts = torch.arange(0, width, math.gcd(width, size))
    return lambda rows: read().flatten()[(torch.arange(num_rows)[rows, None] * width + starts) // size]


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


def _fit(streams: Tensor, nbytes: int) -> Tensor:
    return pad(streams, (0, nbytes - streams.shape[1])) if streams.shape[1] != nbytes else streams.contiguous()


def _round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
