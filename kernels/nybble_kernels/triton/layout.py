"""The planar layout in which affine weights live on the device."""

# K is cut into tiles of 128, 64 or 32 inputs: the largest that lies within one group and divides the
# stored row. So a tile has one scale, and repacking adds no bytes.
#
#   low     [tiles, N, tile * low_bits / 16]   int16   the low 2, 4 or 8 bits of each code
#   high    [tiles, N, tile * high_bits / 16]  int16   the 1 or 2 bits left at widths 3, 5 and 6
#   groups  [G, N]   fp16 scales; with zeros, int32 holding the scale (low half) and the zero (high half)
#
# Of a row's W words in a tile, field j of word i belongs to input j * W + i. At 4 bits and 128 inputs:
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
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import BLOCK, ceil_div, unpack_codes
from nybble_kernels.weights import AffineWeight

_MAX_TILE = 128
_LOW_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}  # fields must divide a word
_CHUNK_WEIGHTS = 1 << 23  # repacked at a time, which bounds the scratch memory of a large head


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanarLayer:
    low: Tensor
    high: Tensor | None
    groups: Tensor
    bias: Tensor | None  # [N] fp32
    bits: int
    tile: int
    tiles_per_group: int
    num_inputs: int

    @property
    def num_outputs(self) -> int:
        return self.low.shape[1]

    @property
    def num_tiles(self) -> int:
        return self.low.shape[0]

    @property
    def constants(self) -> dict[str, int]:
        """The compile-time arguments of every kernel that reads this layout."""
        low_bits = _LOW_BITS[self.bits]
        return {"LOW": low_bits, "HIGH": self.bits - low_bits, "TILE": self.tile, "GROUP_TILES": self.tiles_per_group}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.low, self.high, self.groups, self.bias) if part is not None)


def repack(weight: AffineWeight, bias: Tensor | None, device: torch.device) -> PlanarLayer:
    """Copy `weight` to `device` in the layout above. `bias` is there already."""
    num_outputs, num_inputs = weight.shape
    width = ceil_div(num_inputs, BLOCK) * BLOCK
    group_size = min(weight.group_size, width)
    tile = math.gcd(_MAX_TILE, group_size, width)
    low_bits = _LOW_BITS[weight.bits]
    high_bits = weight.bits - low_bits

    def plane(bits: int) -> Tensor:
        return torch.empty((width // tile, num_outputs, tile * bits // 16), dtype=torch.int16, device=device)

    low, high = plane(low_bits), plane(high_bits) if high_bits else None
    group_dtype = torch.float16 if weight.zeros is None else torch.int32
    groups = torch.empty((weight.scales.shape[1], num_outputs), dtype=group_dtype, device=device)

    step = max(1, _CHUNK_WEIGHTS // width)
    for start in range(0, num_outputs, step):
        rows = slice(start, start + step)
        chunk = weight.rows(rows).to(device)
        codes = unpack_codes(chunk.codes, weight.bits, width).unflatten(1, (-1, tile)).transpose(0, 1)
        low[:, rows] = _to_words(codes & (2**low_bits - 1), low_bits)
        if high is not None:
            high[:, rows] = _to_words(codes >> low_bits, high_bits)
        if chunk.zeros is None:
            groups[:, rows] = chunk.scales.T
        else:
            groups[:, rows] = torch.stack([chunk.scales, chunk.zeros], dim=2).view(torch.int32)[..., 0].T

    return PlanarLayer(
        low=low,
        high=high,
        groups=groups,
        bias=bias,
        bits=weight.bits,
        tile=tile,
        tiles_per_group=group_size // tile,
        num_inputs=num_inputs,
    )


def _to_words(fields: Tensor, bits: int) -> Tensor:
    """[tiles, rows, tile] uint8 -> [tiles, rows, tile * bits / 16] int16."""
    first, *rest = fields.chunk(16 // bits, dim=2)
    words = first.to(torch.int16)
    for j, field in enumerate(rest, start=1):
        words |= field.to(torch.int16) << j * bits
    return words
