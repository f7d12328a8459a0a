"""From another tool's codes, scales and zeros to the weight types of the kernels. No code is ever rounded again."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import ceil_div, pack_codes, packed_bytes, round_up, unpack_codes
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, Weight, smallest_group_size
from nybble_model.errors import damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.storage.tensor_store import StoredTensor

RowReader = Callable[[slice], Tensor]  # reads those output rows of something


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
        codes: RowReader,
        scales: RowReader,
        zeros: RowReader | None = None,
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

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        grouping, sources = self.grouping, self.grouping.sources
        start, stop, _ = columns.indices(grouping.num_stored if sources is None else len(sources))
        assert start % self.column_step == 0
        bits, per_code, group_size = (
            grouping.kernel_format.bits,
            grouping.weights_per_code,
            grouping.kernel_format.group_size,
        )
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
            codes = pack_codes(plain + middle_moves if middle_moves else plain, bits)

        scales = self._scales(rows)[:, groups]
        gain = self._gain if self._table is None else self._gain_for(scales)
        scales = self._finite((scales if gain == 1 else scales.float() * gain).half().contiguous(), "scales")
        tensors = {"codes": codes, "scales": scales}
        if self._table is not None:
            tensors["table"] = self._table / gain
        if self._zeros is not None:
            tensors["zeros"] = self._finite(self._zeros(rows)[:, groups].half().contiguous(), "zeros")
        if grouping.has_one_group:
            group_size = min(group_size, round_up(stop - start, smallest_group_size(per_code)))
        return replace(grouping.kernel_format, group_size=group_size).build(tensors, stop - start)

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


def as_bytes(words: Tensor) -> Tensor:
    """[n, W] integer words, each filled from its lowest bit -> the same bit streams as uint8."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(streams: Tensor, bits: int, count: int) -> Tensor:
    """Bit streams that need not end on a whole block -> [n, count] uint8."""
    return unpack_codes(_fit(streams, packed_bytes(count, bits)), bits, count)


def pack(module: str, codes: Tensor, bits: int) -> Tensor:
    """[n, K] uint8 codes, from fields that had room for larger ones -> bit streams."""
    if bits < 8 and codes.numel() and int(codes.max()) >> bits:
        raise damaged(module, f"it has codes of more than {bits} bits")
    return pack_codes(codes, bits)


def transposed(tensor: StoredTensor) -> RowReader:
    return lambda rows: tensor.read(ALL, rows).T


def by_blocks(read: Callable[[], Tensor], num_rows: int, block_rows: int) -> RowReader:
    """For a statistic that each run of `block_rows` rows shares."""
    return lambda rows: read().reshape(ceil_div(num_rows, block_rows), -1)[torch.arange(num_rows)[rows] // block_rows]


def flat_groups(read: Callable[[], Tensor], shape: tuple[int, int], size: int) -> RowReader:
    """For a statistic of each `size` weights of the flattened matrix: the same, in groups of gcd(K, size)."""
    num_rows, width = shape
    if width % size == 0:
        return lambda rows: read().reshape(num_rows, -1)[rows]
    starts = torch.arange(0, width, math.gcd(width, size))
    return lambda rows: read().flatten()[(torch.arange(num_rows)[rows, None] * width + starts) // size]


def _fit(streams: Tensor, nbytes: int) -> Tensor:
    return pad(streams, (0, nbytes - streams.shape[1])) if streams.shape[1] != nbytes else streams.contiguous()
