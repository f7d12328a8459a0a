"""Finds a packed weight's codes again from the values that they stand for."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import pack_codes
from nybble_kernels.weights import AffineWeight, CodebookWeight, SuperblockWeight
from nybble_quantize.methods.grid import AffineGrid

_CHUNK_CODES = 4096  # whose distances to a whole table are held at once
_DIRECTION = (1.0, 0.618034)  # an irrational slope, along which two entries seldom coincide
_TOLERANCE = 1e-6  # what multiplying an entry by its scale and dividing again may change


def recover_codes(values: Tensor, weight: AffineWeight | CodebookWeight | SuperblockWeight) -> Tensor:
    """The packed codes that give these [N, K] fp32 values. The codes of `weight` itself are not read."""
    if isinstance(weight, CodebookWeight):
        return pack_codes(_table_codes(values, weight), weight.bits)
    if isinstance(weight, SuperblockWeight):
        return pack_codes(_superblock_codes(values, weight), weight.bits)
    zeros = torch.full_like(weight.scales, 2 ** (weight.bits - 1)) if weight.zeros is None else weight.zeros
    grid = AffineGrid(weight.format, _nonzero(weight.scales), zeros.float())
    return grid.pack(grid.nearest_codes(values)).codes


def _superblock_codes(values: Tensor, weight: SuperblockWeight) -> Tensor:
    """[N, K] uint8."""
    groups = values.view(len(values), -1, weight.group_size)
    minimums = weight.group_minimums()
    if minimums is not None:
        groups = groups + minimums[..., None]
    levels = (groups / _nonzero(weight.group_scales())[..., None]).flatten(1)
    if weight.table is not None:
        return _find(levels.reshape(-1, 1), weight.table).view_as(levels).to(torch.uint8)
    zero = 2 ** (weight.bits - 1) if minimums is None else 0
    return levels.round_().add_(zero).to(torch.uint8)


def _table_codes(values: Tensor, weight: CodebookWeight) -> Tensor:
    """[N, num_codes] uint8."""
    group_of_input = torch.arange(weight.num_inputs) // weight.group_size
    entries = values / _nonzero(weight.scales)[:, group_of_input]
    num_whole = weight.num_inputs // weight.weights_per_code
    whole_width = num_whole * weight.weights_per_code
    codes = _find(entries[:, :whole_width].reshape(-1, weight.weights_per_code), weight.table)
    codes = pad(codes.view(len(values), num_whole), (0, weight.num_codes - num_whole))
    if num_whole < weight.num_codes:  # a row of odd width ends in half a pair
        codes[:, -1] = _find(entries[:, -1:], weight.table[:, :1])
    return codes.to(torch.uint8)


def _find(points: Tensor, table: Tensor) -> Tensor:
    """The index of each point's entry: by a binary search along one direction, and by distance where that misses."""
    direction = torch.tensor(_DIRECTION[: table.shape[1]])
    keys, order = (table @ direction).sort()
    indices = order[torch.bucketize(points @ direction, (keys[1:] + keys[:-1]) / 2)]
    is_missed = (table[indices] - points).abs().amax(1) > _TOLERANCE
    for chunk in is_missed.nonzero().flatten().split(_CHUNK_CODES):
        indices[chunk] = (points[chunk, None] - table).square().sum(2).argmin(1)
    return indices


def _nonzero(scales: Tensor) -> Tensor:
    """The scales in fp32, safe to divide by. Where one is zero, every code gives the same value."""
    return scales.float().masked_fill(scales == 0, 1)
