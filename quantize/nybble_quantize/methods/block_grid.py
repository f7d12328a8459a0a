"""The levels and scales that one of GGUF's block types can give a matrix.

A weight is scale * level - minimum. Tensors here are transposed, with the N outputs last.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import pack_codes
from nybble_kernels.weight_format import SUPERBLOCK, WeightFormat
from nybble_kernels.weights import Weight, build_weight
from nybble_model.storage.gguf.blocks import BLOCK_TYPES
from nybble_quantize.methods.grid import SMALLEST_SCALE

_NUM_CANDIDATES = 16  # for each group. With 8, IQ4 loses 5% more, and with 36 it loses 1% less.
# How far a group's extreme weight may lie beyond the last level, in steps: from the least tried to the most.
# With many levels, room to spare costs little, and gives more grids to choose from.
_SYMMETRIC_CLIPS = {3: (-0.6, 1.2), 4: (-0.8, 0.8), 5: (-2.0, 1.0), 6: (-3.0, 1.0), 8: (-6.0, 1.0)}  # by width
_CLIPS_WITH_MINIMUM = {2: (0.0, 0.6), 4: (-0.3, 0.6), 5: (-0.6, 0.4)}
_TABLE_CLIPS = (-0.7, 0.5)
_HEADROOM = 1.04  # of a superblock's scale, for the weights that feedback moves outward
# By (bits, has minimums), the largest multiplier of a superblock's scale.
_LARGEST_MULTIPLIER = {(2, True): 15, (3, False): 31, (4, False): 31, (4, True): 63, (5, True): 63, (6, False): 127}


class EvenLevels:
    """Consecutive integers: from 0 where there is a minimum, and otherwise about 0."""

    end_step = 1

    def __init__(self, weight_format: WeightFormat) -> None:
        self.lowest = 0 if weight_format.has_zeros else -(2 ** (weight_format.bits - 1))
        self.highest = self.lowest + 2**weight_format.bits - 1

    def nearest(self, x: Tensor) -> Tensor:
        """The level that is nearest to each value."""
        return x.round().clamp_(self.lowest, self.highest)

    def codes(self, levels: Tensor) -> Tensor:
        """The code of each level, as uint8."""
        return (levels - self.lowest).to(torch.uint8)


class TableLevels:
    """IQ4's integers, which lie closer together near 0."""

    def __init__(self, device: torch.device) -> None:
        entries = BLOCK_TYPES["IQ4_NL"].table
        assert entries is not None
        self.lowest = entries[0]
        self.highest = entries[-1]
        self.end_step = entries[1] - entries[0]
        self.table = torch.tensor(entries, dtype=torch.float32, device=device)
        # The nearest level changes only at multiples of 1/2, so a lookup finds it faster than a search does.
        centres = torch.arange(self.lowest + 0.25, self.highest + 0.5, 0.5, device=device)
        self._nearest = self.table[(centres[:, None] - self.table).abs().argmin(1)]

    def nearest(self, x: Tensor) -> Tensor:
        """The level that is nearest to each value."""
        cells = x.clamp(self.lowest, self.highest).sub_(self.lowest).mul_(2).int()
        return self._nearest.index_select(0, cells.flatten()).view(x.shape)

    def codes(self, levels: Tensor) -> Tensor:
        """The code of each level, as uint8."""
        return torch.bucketize(levels, self.table, out_int32=True).to(torch.uint8)


@dataclass(frozen=True, slots=True)
class GroupScales:
    """Scales and minimums that the block type holds exactly, in fp32. Without minimums, those are None."""

    scales: Tensor
    minimums: Tensor | None


class BlockGrid:
    """The grids among which each group of a matrix chooses.

    With two levels of scales, each superblock's are fixed first, and its groups are offered only their multiples.
    """

    def __init__(self, weight: Tensor, weight_format: WeightFormat) -> None:
        """`weight` is [K, N] fp32."""
        self._format = weight_format
        self._has_table = weight_format.type in ("codebook", "superblock_codebook")
        self.levels = TableLevels(weight.device) if self._has_table else EvenLevels(weight_format)
        self._clips = self._candidate_clips(weight.device)
        self._units: GroupScales | None = None  # [S, N], of the superblocks
        if weight_format.has_superblocks:
            self._largest_multiplier = _LARGEST_MULTIPLIER[weight_format.bits, weight_format.has_zeros]
            self._units = self._superblock_units(weight)

    def candidates(self, group: int, weight: Tensor) -> GroupScales:
        """[num_candidates, N] grids for the [group_size, N] weights of a group."""
        low, high = _range(weight, dim=0)
        if self._format.has_zeros:
            low_clips, high_clips = self._clips
            scales = (high - low) / (self.levels.highest + low_clips + high_clips)
            return self._representable(group, scales, -low - low_clips * scales)
        upright, turned = self._spanning_scales(low, high, self._clips[0])
        if self._has_table:  # its two sides differ, so turning it gives another grid
            return self._representable(group, torch.cat([upright, -turned]), None)
        return self._representable(group, upright.where(upright <= turned, -turned), None)

    def pack(self, levels: Tensor, chosen: GroupScales) -> Weight:
        """The weight with these [K, N] levels, on the [G, N] grids that were chosen from the candidates."""
        tensors = {"codes": pack_codes(self.levels.codes(levels).T, self._format.bits)}
        if isinstance(self.levels, TableLevels):
            tensors["table"] = self.levels.table[:, None]
        if self._units is None:
            tensors["scales"] = chosen.scales.T.half()
            if chosen.minimums is not None:
                tensors["zeros"] = (chosen.minimums / chosen.scales).T.half()
        else:
            tensors["scales"] = self._units.scales.T.half()
            tensors["multipliers"] = _multipliers(chosen.scales, self._units.scales)
            if chosen.minimums is not None and self._units.minimums is not None:
                tensors["min_scales"] = self._units.minimums.T.half()
                tensors["min_multipliers"] = _multipliers(chosen.minimums, self._units.minimums)
        return build_weight(self._format, {name: tensor.contiguous() for name, tensor in tensors.items()}, len(levels))

    def _candidate_clips(self, device: torch.device) -> Tensor:
        """[ends, num_clips, 1]. With a minimum, each end of the range is clipped apart."""
        bits = self._format.bits
        if self._format.has_zeros:
            clips = torch.linspace(*_CLIPS_WITH_MINIMUM[bits], math.isqrt(_NUM_CANDIDATES), device=device)
            return torch.cartesian_prod(clips, clips).T[..., None]
        if self._has_table:
            return torch.linspace(*_TABLE_CLIPS, _NUM_CANDIDATES // 2, device=device)[None, :, None]
        return torch.linspace(*_SYMMETRIC_CLIPS[bits], _NUM_CANDIDATES, device=device)[None, :, None]

    def _spanning_scales(self, low: Tensor, high: Tensor, clips: Tensor | float) -> tuple[Tensor, Tensor]:
        """The sizes of the positive and of the negative scale whose levels span a range, but for the clipping."""
        below = clips * self.levels.end_step - self.levels.lowest
        above = clips * self.levels.end_step + self.levels.highest
        return torch.maximum(-low / below, high / above), torch.maximum(high / below, -low / above)

    def _superblock_units(self, weight: Tensor) -> GroupScales:
        """Those with which the largest multiplier spans a superblock's widest group."""
        group_size = self._format.group_size
        low, high = _range(weight.view(-1, SUPERBLOCK // group_size, group_size, weight.shape[1]), dim=2)

        def unit(values: Tensor) -> Tensor:
            return _in_fp16(values.amax(1) * _HEADROOM / self._largest_multiplier)

        if self._format.has_zeros:
            return GroupScales(unit((high - low) / self.levels.highest), unit(-low))
        return GroupScales(unit(torch.minimum(*self._spanning_scales(low, high, 0))), None)

    def _representable(self, group: int, scales: Tensor, minimums: Tensor | None) -> GroupScales:
        """The nearest values that the block type can store. No scale is 0."""
        if self._units is None:
            scales = _in_fp16(scales)
            if minimums is not None:  # nybble stores a zero point and GGUF its product with the scale
                minimums = (scales * (minimums / scales).half().float()).half().float()
            return GroupScales(scales, minimums)
        superblock = group * self._format.group_size // SUPERBLOCK
        unit = self._units.scales[superblock]
        multipliers = (scales.abs() / unit).round_().clamp_(1, self._largest_multiplier)
        if minimums is not None and self._units.minimums is not None:
            min_unit = self._units.minimums[superblock]
            minimums = (minimums / min_unit).round_().clamp_(0, self._largest_multiplier) * min_unit
        return GroupScales(multipliers.copysign(scales) * unit, minimums)


def _range(weight: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest weight, widened to hold 0."""
    return weight.amin(dim).clamp_max_(0), weight.amax(dim).clamp_min_(0)


def _in_fp16(scales: Tensor) -> Tensor:
    return scales.abs().clamp_min(SMALLEST_SCALE).copysign(scales).half().float()


def _multipliers(values: Tensor, units: Tensor) -> Tensor:
    """[N, G] int8: [G, N] values as multiples of their superblocks' [S, N] units."""
    by_group = units.repeat_interleave(len(values) // len(units), dim=0)
    return (values / by_group).round_().T.to(torch.int8)
