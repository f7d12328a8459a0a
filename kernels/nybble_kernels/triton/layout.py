"""The planar layout in which packed weights live on the device."""

# K is padded to whole tiles of 128 inputs, whatever the group size.
#
#   low     [tiles, N, codes * low_bits / 16]  int16   the low 2, 4 or 8 bits of each code
#   high    [tiles, N, codes * high_bits / 16] int16   the 1 or 2 bits left at widths 3, 5 and 6
#   groups  [G / GROUPS, N, GROUPS]  int16 multipliers; with zeros, int32: a multiplier (low half) and an offset
#   gains   [N]          fp32 powers of two
#   table   [2 ** bits]  a codebook: int16, or int32 holding a pair
#
# A trellis weight has int32 planes in `low`, which trellis_layout.py draws, offsets, and no `high` or `table`.
#
# A superblock weight is widened: each group gets a 16-bit multiplier of its own, and an offset if it has a minimum.
#
# GROUPS counts the groups in a tile, and is 1 if they are as long or longer. Multipliers, offsets and the table are
# the bits of numbers in the activations' dtype. A weight is its row's gain times what dequantize.py makes of those.
#
# A tile has a code for each input, or for each two. Single weights of up to 4 bits are read as pairs, through a
# table of all pairs of entries, which halves the look-ups (as in FLUTE, arXiv 2407.10960).
#
# Of a row's W words in a tile, field j of word i belongs to code j * W + i. At 4 bits:
#
#   bits      15..12  11..8  7..4  3..0
#   word 0      96     64     32     0
#   word 1      97     65     33     1      and so on to word 31
#
# Why: a tensor core wants neighbouring inputs in the two halves of a register, and eight inputs in the registers of
# four neighbouring threads. Here they sit at the same bits of neighbouring words, so decoding is a shift and a mask
# and moves nothing between threads. That needs eight words in a plane of one bit, and hence 128 inputs in a tile.
# Tiles come first so that a block of rows is one aligned run of memory whatever K is. A multiplier and its
# offset share a word because asynchronous copies move no less than 4 bytes.

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import ceil_div, packed_bytes, row_chunks, unpack_codes
from nybble_kernels.triton.trellis_layout import repack_symbols
from nybble_kernels.weights import AffineWeight, PackedWeight, SuperblockWeight, TrellisWeight

TILE = 128
MAX_UNCENTERED_BITS = 4  # of codes with zeros. dequantize.py says why wider ones are centred first.
_LOW_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}  # fields must divide a word
_CHUNK_WEIGHTS = 1 << 25  # repacked at a time, which bounds the scratch memory of a large head
_LARGEST_EXPONENT = {torch.float16: 15, torch.bfloat16: 127}
_LIFTED_STEP = {torch.float16: 2.0**-9, torch.bfloat16: 2.0**-6}  # the least subnormal times 2 ** largest exponent


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanarWeight:
    """A quantized weight on the device, in the layout drawn above."""

    low: Tensor
    high: Tensor | None
    groups: Tensor
    gains: Tensor
    table: Tensor | None
    bits: int  # of one code
    tiles_per_group: int
    num_inputs: int

    @property
    def num_outputs(self) -> int:
        return self.low.shape[1]

    @property
    def num_tiles(self) -> int:
        return ceil_div(self.num_inputs, TILE)

    @property
    def is_trellis(self) -> bool:
        return self.low.dtype == torch.int32

    @property
    def groups_per_tile(self) -> int:
        """In units of 2^-30 and rounded up, so that a kernel finds a tile's row of `groups` without dividing."""
        return ceil_div(1 << 30, self.tiles_per_group)

    @property
    def constants(self) -> dict[str, int]:
        """The compile-time arguments of every kernel that reads this layout."""
        if self.is_trellis:
            return {"LOW": self.bits, "HIGH": 0, "CODES": TILE, "GROUPS": 1}
        low_bits = _LOW_BITS[self.bits]
        codes = self.low.shape[2] * 16 // low_bits
        return {"LOW": low_bits, "HIGH": self.bits - low_bits, "CODES": codes, "GROUPS": self.groups.shape[2]}

    @property
    def format(self) -> str:
        """Equal for weights that the same binaries read, such as "affine4/128"."""
        if self.is_trellis:
            kind = "trellis"
        elif self.table is not None:
            kind = "pairs" if self.table.dtype == torch.int32 else "singles"
        else:
            kind = "affine" if self.groups.dtype == torch.int32 else "symmetric"
        return f"{kind}{self.bits}/{TILE // self.groups.shape[2]}"

    @property
    def nbytes(self) -> int:
        parts = self.low, self.high, self.groups, self.gains, self.table
        return sum(part.nbytes for part in parts if part is not None)

    def clone(self) -> "PlanarWeight":
        """A copy with codes and scales in memory of its own."""
        high = None if self.high is None else self.high.clone()
        return replace(self, low=self.low.clone(), high=high, groups=self.groups.clone())


def repack(weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> PlanarWeight:
    """Copy `weight` to `device` in the layout above, for activations of `dtype`."""
    num_tiles = ceil_div(weight.num_inputs, TILE)
    bits, table = weight.bits, weight.tensors().get("table")
    if table is not None:
        table = table.to(device)
        if weight.weights_per_code == 1 and bits <= 4:
            table = _all_pairs(table)
            bits *= 2
    if isinstance(weight, TrellisWeight):
        low, high = repack_symbols(weight, device, _CHUNK_WEIGHTS), None
    else:
        tile_codes = TILE if table is None else TILE // table.shape[1]
        low, high = _planes(weight, bits, (num_tiles, tile_codes), device)

    group_size = weight.group_size if weight.group_size < weight.num_inputs else num_tiles * TILE
    groups, gains = _groups_and_gains(weight, device, dtype)
    if group_size % TILE:
        groups = _by_tile(groups, group_size, num_tiles)
        tiles_per_group = 1
    else:
        groups = groups.T[:, :, None]
        tiles_per_group = group_size // TILE

    return PlanarWeight(
        low=low,
        high=high,
        groups=_in_whole_words(groups),
        gains=gains,
        table=None if table is None else _to_entries(table, dtype),
        bits=bits,
        tiles_per_group=tiles_per_group,
        num_inputs=weight.num_inputs,
    )


def _planes(
    weight: PackedWeight, bits: int, tiles: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """`low` and `high`. `tiles` is their number, and the codes in each."""
    num_tiles, tile_codes = tiles
    low_bits = _LOW_BITS[bits]

    def plane(bits: int) -> Tensor:
        return torch.empty((num_tiles, weight.shape[0], tile_codes * bits // 16), dtype=torch.int16, device=device)

    low = plane(low_bits)
    high = plane(bits - low_bits) if bits > low_bits else None
    missing_bytes = packed_bytes(num_tiles * tile_codes, bits) - weight.codes.shape[1]
    for rows in row_chunks(weight.shape, _CHUNK_WEIGHTS):
        packed = pad(weight.codes[rows].to(device), (0, missing_bytes))
        codes = unpack_codes(packed, bits, num_tiles * tile_codes)
        codes = codes.unflatten(1, tiles).transpose(0, 1)
        low[:, rows] = _to_words(codes & (2**low_bits - 1), low_bits)
        if high is not None:
            high[:, rows] = _to_words(codes >> low_bits, bits - low_bits)
    return low, high


def _groups_and_gains(weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The words of `groups` as [N, G], and `gains`, which bring each row's largest scale to just under 1."""
    scales = weight.group_scales().to(device)
    minimums = weight.group_minimums() if isinstance(weight, SuperblockWeight) else None
    sizes = scales.abs()
    if minimums is not None:  # a row whose scales are all zero may still have minimums, which must stay in range
        minimums = minimums.to(device)
        sizes = sizes.maximum(minimums.abs() / 2**weight.bits)
    largest = sizes.amax(1, keepdim=True).nan_to_num(1.0, posinf=1.0).clamp_min(2.0**-24)
    gains = largest / largest.frexp().mantissa
    multipliers = scales / gains
    gains = gains[:, 0]
    if "table" in weight.tensors():
        return multipliers.to(dtype).view(torch.int16), gains

    step = _LIFTED_STEP[dtype]
    is_centered = weight.format.has_zeros and weight.bits > MAX_UNCENTERED_BITS
    lift = 1.0 if is_centered else 2.0 ** _LARGEST_EXPONENT[dtype]
    multipliers = (multipliers * lift).to(dtype)
    if isinstance(weight, TrellisWeight):  # whose loop has no instructions to spare for deriving the offset
        zeros = torch.full_like(scales, weight.code.center)  # a power of two, so the offset is exact
    elif isinstance(weight, AffineWeight) and weight.zeros is not None:
        zeros = weight.zeros.to(device).float()
    elif minimums is not None:
        zeros = torch.zeros_like(scales)
    else:
        return multipliers.view(torch.int16), gains / step
    center = 2 ** (weight.bits - 1) if is_centered else 0
    offsets = (center - zeros) * (multipliers.double() * (step / lift))
    if minimums is not None:
        offsets -= minimums / gains[:, None] * step
    words = torch.stack([multipliers, offsets.to(dtype)], dim=2).view(torch.int32)[..., 0]
    return words, gains / step


def _by_tile(groups: Tensor, group_size: int, num_tiles: int) -> Tensor:
    """[N, G] -> [tiles, N, GROUPS]. A group that does not divide a tile, such as 96, becomes several that do."""
    piece = math.gcd(group_size, TILE)
    starts = torch.arange(0, num_tiles * TILE, piece, device=groups.device)
    owners = (starts // group_size).clamp_max(groups.shape[1] - 1)
    return torch.unflatten(groups[:, owners], 1, (num_tiles, -1)).transpose(0, 1)


def _in_whole_words(groups: Tensor) -> Tensor:
    """A contiguous copy with room after it, since the last 16-bit multiplier may be read with a neighbour."""
    room = torch.empty((groups.numel() + 1,), dtype=groups.dtype, device=groups.device)
    return room[:-1].view(groups.shape).copy_(groups)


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
