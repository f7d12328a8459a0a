"""The planar layout in which packed weights live on the device."""

# K is cut into tiles of 128, 64 or 32 inputs: the largest that lies within one group and divides the
# stored row. So a tile has one scale, and repacking adds no bytes.
#
#   low     [tiles, N, codes * low_bits / 16]  int16   the low 2, 4 or 8 bits of each code
#   high    [tiles, N, codes * high_bits / 16] int16   the 1 or 2 bits left at widths 3, 5 and 6
#   groups  [G, N]   fp16 scales; with zeros, int32 holding the scale (low half) and the zero (high half)
#   table   [2 ** bits]   a codebook in the activations' dtype: int16, or int32 holding a pair
#
# A tile has a code for each input, or for each two. Single weights of up to 4 bits are read as pairs, through a
# table of all pairs of entries, which halves the look-ups (as in FLUTE, arXiv 2407.10960).
#
# Of a row's W words in a tile, field j of word i belongs to code j * W + i. At 4 bits and 128 inputs:
#
#   bits      15..12  11..8  7..4  3..0
#   word 0      96     64     32     0
#   word 1      97     65     33     1      and so on to word 31
#
# Why: a tensor core wants neighbouring inputs in the two halves of a register. Here they sit at the same
# bits of neighbouring words, so decoding is a shift and a mask and moves nothing between threads.
# Tiles come first so that a block of rows is one aligned run of memory whatever K is. A scale and its
# zero share a word because asynchronous copies move no less than 4 bytes.

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble_kernels.packing import BLOCK, ceil_div, round_up, row_chunks, unpack_codes
from nybble_kernels.weights import AffineWeight, CodebookWeight

_MAX_TILE = 128
_MAX_LOOK_UPS = 64  # in a row of a tile; more spill registers
_LOW_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}  # fields must divide a word
_CHUNK_WEIGHTS = 1 << 23  # repacked at a time, which bounds the scratch memory of a large head


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanarWeight:
    """A quantized weight on the device, in the layout drawn above."""

    low: Tensor
    high: Tensor | None
    groups: Tensor
    table: Tensor | None
    exact_table: Tensor | None  # [2 ** bits, 1 or 2] fp32, for embedding
    bits: int  # of one code
    tile: int
    tiles_per_group: int
    num_inputs: int
    fine_zeros: bool  # whether some zero has more digits than the activations' dtype

    @property
    def num_outputs(self) -> int:
        return self.low.shape[1]

    @property
    def num_tiles(self) -> int:
        return self.low.shape[0]

    @property
    def groups_per_tile(self) -> int:
        """In units of 2^-30 and rounded up, so that a kernel finds a tile's group without dividing."""
        return ceil_div(1 << 30, self.tiles_per_group)

    @property
    def constants(self) -> dict[str, int]:
        """The compile-time arguments of every kernel that reads this layout."""
        low_bits = _LOW_BITS[self.bits]
        codes = self.low.shape[2] * 16 // low_bits
        return {"LOW": low_bits, "HIGH": self.bits - low_bits, "TILE": self.tile, "CODES": codes}

    @property
    def format(self) -> str:
        """Equal for weights that the same binaries read, such as "affine4/128"."""
        if self.exact_table is not None:
            kind = "pairs" if self.exact_table.shape[1] == 2 else "singles"
        elif self.groups.is_floating_point():
            kind = "symmetric"
        else:
            kind = "fine" if self.fine_zeros else "affine"
        return f"{kind}{self.bits}/{self.tile}"

    @property
    def nbytes(self) -> int:
        parts = self.low, self.high, self.groups, self.table, self.exact_table
        return sum(part.nbytes for part in parts if part is not None)

    def clone(self) -> "PlanarWeight":
        """A copy with codes and scales in memory of its own."""
        high = None if self.high is None else self.high.clone()
        return replace(self, low=self.low.clone(), high=high, groups=self.groups.clone())


def repack(weight: AffineWeight | CodebookWeight, device: torch.device, dtype: torch.dtype) -> PlanarWeight:
    """Copy `weight` to `device` in the layout above, for activations of `dtype`."""
    num_outputs, num_inputs = weight.shape
    width = round_up(weight.num_codes, BLOCK) * weight.weights_per_code
    group_size = min(weight.group_size, width)
    bits, table, zeros = weight.bits, None, None
    if isinstance(weight, AffineWeight):
        zeros = weight.zeros
    else:
        table = weight.table.to(device)
        if weight.weights_per_code == 1 and bits <= 4:
            table = _all_pairs(table)
            bits *= 2
    weights_per_code = 1 if table is None else table.shape[1]
    max_tile = _MAX_TILE if table is None else _MAX_LOOK_UPS * weights_per_code
    tile = math.gcd(max_tile, group_size, width)
    tile_codes = tile // weights_per_code
    num_tiles = width // tile
    low_bits = _LOW_BITS[bits]

    def plane(bits: int) -> Tensor:
        return torch.empty((num_tiles, num_outputs, tile_codes * bits // 16), dtype=torch.int16, device=device)

    low = plane(low_bits)
    high = plane(bits - low_bits) if bits > low_bits else None
    group_dtype = torch.float16 if zeros is None else torch.int32
    groups = torch.empty((weight.scales.shape[1], num_outputs), dtype=group_dtype, device=device)

    for rows in row_chunks((num_outputs, width), _CHUNK_WEIGHTS):
        codes = unpack_codes(weight.codes[rows].to(device), bits, num_tiles * tile_codes)
        codes = codes.unflatten(1, (num_tiles, tile_codes)).transpose(0, 1)
        low[:, rows] = _to_words(codes & (2**low_bits - 1), low_bits)
        if high is not None:
            high[:, rows] = _to_words(codes >> low_bits, bits - low_bits)
        group = weight.scales[rows].to(device)
        if zeros is not None:
            group = torch.stack([group, zeros[rows].to(device)], dim=2).view(torch.int32)[..., 0]
        groups[:, rows] = group.T

    return PlanarWeight(
        low=low,
        high=high,
        groups=groups,
        table=None if table is None else _to_entries(table, dtype),
        exact_table=None if table is None else table.clone(memory_format=torch.contiguous_format),
        bits=bits,
        tile=tile,
        tiles_per_group=group_size // tile,
        num_inputs=num_inputs,
        fine_zeros=zeros is not None and not torch.equal(zeros.to(dtype).half(), zeros),
    )


def _all_pairs(table: Tensor) -> Tensor:
    """[n, 1] -> [n * n, 2]: the table for two neighbouring codes read as one, the first in its low bits."""
    firsts = table.repeat(len(table), 1)
    seconds = table.repeat_interleave(len(table), 0)
    return torch.cat([firsts, seconds], dim=1)


def _to_entries(table: Tensor, dtype: torch.dtype) -> Tensor:
    """The table in `dtype`, with the bits of each entry as one integer."""
    return table.to(dtype).flatten().view(torch.int32 if table.shape[1] == 2 else torch.int16)


def _to_words(fields: Tensor, bits: int) -> Tensor:
    """[tiles, rows, codes] uint8 -> [tiles, rows, codes * bits / 16] int16."""
    first, *rest = fields.chunk(16 // bits, dim=2)
    words = first.to(torch.int16)
    for j, field in enumerate(rest, start=1):
        words |= field.to(torch.int16) << j * bits
    return words
