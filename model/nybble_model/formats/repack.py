"""Repacks another tool's codes, scales and zeros as the weight types of the kernels. No code is rounded again."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import ceil_div, pack_codes, packed_bytes, unpack_codes
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, Weight, build_weight
from nybble_model.errors import damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.planning.sizes import matrix_size
from nybble_model.storage.tensor_store import StoredTensor

RowReader = Callable[[slice], Tensor]  # reads the codes, scales or zeros of those output channels


class Repacked:
    """A lazy matrix in another tool's format, which is repacked for the kernels as it is read.

    `codes` gives little-endian bit streams in the stored order of columns, as uint8 [n, at least enough].
    `scales` and `zeros` give [n, G] of any type. With no zeros and no table, the zero is 2 ** (bits - 1).

    Kernels keep scales in fp16, so wider ones round: by at most 2 ** -11 of themselves, or for those below
    fp16's normal range, 2 ** -12 of the largest. Where the largest is itself too small or too large for that,
    a power of two, the gain, moves from the table or the input scale into the scales.
    Every part that is read has the same gain, so the parts can be stacked.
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
        num_experts: int = 1,
    ) -> None:
        assert grouping.has_zeros == (zeros is not None) and grouping.is_codebook == (table is not None)
        self.grouping = grouping
        self.shape = grouping.shape
        self.column_step = grouping.column_step
        self.is_trellis = False
        self.codes, self.scales, self.zeros = codes, scales, zeros
        self.has_fp16_scales = has_fp16_scales
        self._module = module
        self._num_experts = num_experts
        self.table = None if table is None else self._finite(table.float(), "table")
        self._input_scale = None if input_scale is None else self._finite(input_scale, "input scales")

    @cached_property
    def transform(self) -> InputTransform | None:
        """The grouping's transform, with the format's own scale of the inputs. It takes the gain if no table does."""
        gain = self._gain if self.table is None else 1.0
        if self._input_scale is None and gain == 1:
            return self.grouping.transform
        scale = torch.ones(self.shape[1]) if self._input_scale is None else self._input_scale
        transform = self.grouping.transform or InputTransform()
        if transform.gather is not None:
            scale = scale[transform.gather]
        return replace(transform, scale=scale / gain)

    @property
    def nbytes(self) -> int:
        """The size of the matrix as the kernels take it."""
        return matrix_size(self.shape, self.grouping.kernel_format, self.transform).nbytes

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Read some output channels, and some of the kernel's columns."""
        grouping = self.grouping
        weight_format = grouping.kernel_format
        width = grouping.num_stored if grouping.sources is None else len(grouping.sources)
        start, stop, _ = columns.indices(width)
        assert start % self.column_step == 0
        groups = slice(start // weight_format.group_size, ceil_div(stop, weight_format.group_size))

        tensors = {"codes": self._read_codes(rows, start, stop)}
        scales = self.scales(rows)[:, groups]
        if self.table is not None:
            tensors["table"] = self.table / self._gain
        if self._gain != 1:
            scales = scales.float() * self._gain
        tensors["scales"] = self._finite(scales.half().contiguous(), "scales")
        if self.zeros is not None:
            zeros = self.zeros(rows)[:, groups]
            tensors["zeros"] = self._finite(zeros.half().contiguous(), "zeros")

        if grouping.has_one_group:  # a part of such a row is one smaller group
            weight_format = replace(weight_format, group_size=grouping.whole_blocks(stop - start))
        return build_weight(weight_format, tensors, stop - start)

    def _read_codes(self, rows: slice, start: int, stop: int) -> Tensor:
        """The packed codes of the kernel's columns from `start` to `stop`."""
        grouping = self.grouping
        bits = grouping.kernel_format.bits
        streams = self.codes(rows)
        if grouping.sources is None and bits == grouping.bits:  # the bytes are already right
            first_byte = start // grouping.weights_per_code * bits // 8
            num_codes = ceil_div(stop - start, grouping.weights_per_code)
            return _resize_rows(streams[:, first_byte:], packed_bytes(num_codes, bits))

        codes = unpack(streams, grouping.bits, grouping.num_stored)
        if grouping.sources is None:
            codes = codes[:, start:stop]
        else:
            sources = grouping.sources[start:stop].clamp(min=0)  # padding meets a zero input, so any code will do
            codes = torch.from_numpy(codes.numpy().take(sources.numpy(), axis=1))  # torch gathers bytes far slower
        if not grouping.has_zeros and bits != grouping.bits:  # the implied zero point moves with the width
            codes = codes + (2 ** (bits - 1) - 2 ** (grouping.bits - 1))
        return pack_codes(codes, bits)

    @cached_property
    def _gain(self) -> float:
        """A power of two that brings the largest scale well within fp16's normal range, if it is not.

        Nearly always a stack's first expert shows that none is needed, and the others' scales are not read.
        """
        if self.has_fp16_scales:
            return 1.0
        height = self.shape[0] // self._num_experts
        largest = 0.0
        for first_row in range(0, self.shape[0], height):
            scales = self.scales(slice(first_row, first_row + height))
            largest = max(largest, float(self._finite(scales.abs().max(), "scales")))
            if first_row == 0 and (scales.dtype == torch.float16 or _suits_fp16(largest)):
                return 1.0
        if largest == 0 or _suits_fp16(largest):
            return 1.0
        _, exponent = math.frexp(largest)
        wanted_exponent = -8 if largest < 1 else 15
        return math.ldexp(1.0, min(100, wanted_exponent - exponent))  # any more, and its inverse could leave fp32

    def _finite(self, values: Tensor, what: str) -> Tensor:
        if not values.isfinite().all():
            raise damaged(self._module, f"its {what} hold NaN or a value out of range")
        return values


def _suits_fp16(largest_scale: float) -> bool:
    return 2.0**-13 <= largest_scale <= 2.0**15


def as_bytes(words: Tensor) -> Tensor:
    """The bit streams in [n, W] integer words, each filled from its lowest bit, as uint8."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(streams: Tensor, bits: int, count: int) -> Tensor:
    """The [n, count] uint8 codes in bit streams, which need not be padded as the kernels' are."""
    return unpack_codes(_resize_rows(streams, packed_bytes(count, bits)), bits, count)


def pack(module: str, codes: Tensor, bits: int) -> Tensor:
    """The bit streams of [n, K] uint8 codes, which come from fields that had room for larger ones."""
    if bits < 8 and codes.numel() and int(codes.max()) >= 2**bits:
        raise damaged(module, f"it has codes of more than {bits} bits")
    return pack_codes(codes, bits)


def transposed(tensor: StoredTensor) -> RowReader:
    """The reader for a tensor that has a column for each output channel."""
    return lambda rows: tensor.read(ALL, rows).T


def by_tiles(read: Callable[[], Tensor], num_rows: int, tile_rows: int) -> RowReader:
    """The reader for scales or zeros that each run of `tile_rows` rows shares."""

    def read_rows(rows: slice) -> Tensor:
        per_run = read().reshape(ceil_div(num_rows, tile_rows), -1)
        return per_run[torch.arange(num_rows)[rows] // tile_rows]

    return read_rows


def flat_groups(read: Callable[[], Tensor], shape: tuple[int, int], size: int) -> RowReader:
    """The reader for scales or zeros of each `size` weights of the flattened matrix, in groups of gcd(K, size)."""
    num_rows, width = shape

    def read_rows(rows: slice) -> Tensor:
        if width % size == 0:
            return read().reshape(num_rows, -1)[rows]
        row_starts = torch.arange(num_rows)[rows, None] * width
        group_starts = row_starts + torch.arange(0, width, math.gcd(width, size))
        return read().flatten()[group_starts // size]

    return read_rows


def _resize_rows(streams: Tensor, nbytes: int) -> Tensor:
    """Cut each row to `nbytes`, or pad it with zeros."""
    if streams.shape[1] == nbytes:
        return streams.contiguous()
    return pad(streams, (0, nbytes - streams.shape[1]))
