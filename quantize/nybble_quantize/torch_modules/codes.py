"""Finds a packed weight's codes again from the values that they stand for."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import pack_codes
from nybble_kernels.weights import AffineWeight, CodebookWeight
from nybble_quantize.methods.grid import AffineGrid

_CHUNK_CODES = 4096  # whose distances to a whole table are held at once


def recover_codes(values: Tensor, weight: AffineWeight | CodebookWeight) -> Tensor:
    """The packed codes that give these [N, K] fp32 values. The codes of `weight` itself are not read."""
    if isinstance(weight, CodebookWeight):
        return pack_codes(_table_codes(values, weight), weight.bits)
    zeros = torch.full_like(weight.scales, 2 ** (weight.bits - 1)) if weight.zeros is None else weight.zeros
    grid = AffineGrid(weight.format, _nonzero(weight.scales), zeros.float())
    return grid.pack(grid.nearest_codes(values)).codes


def _table_codes(values: Tensor, weight: CodebookWeight) -> Tensor:
    """[N, num_codes] uint8."""
    group_of_input = torch.arange(weight.num_inputs) // weight.group_size
    entries = values / _nonzero(weight.scales)[:, group_of_input]
    num_whole = weight.num_inputs // weight.weights_per_code
    whole_width = num_whole * weight.weights_per_code
    codes = _nearest(entries[:, :whole_width].reshape(-1, weight.weights_per_code), weight.table)
    codes = pad(codes.view(len(values), num_whole), (0, weight.num_codes - num_whole))
    if num_whole < weight.num_codes:  # a row of odd width ends in half a pair
        codes[:, -1] = _nearest(entries[:, -1:], weight.table[:, :1])
    return codes.to(torch.uint8)


def _nearest(points: Tensor, table: Tensor) -> Tensor:
    """The index of each point's entry. Distances by matrix products would be too coarse to tell close entries apart."""
    indices = []
    for chunk in points.split(_CHUNK_CODES):
        indices.append(torch.cdist(chunk, table, compute_mode="donot_use_mm_for_euclid_dist").argmin(1))
    return torch.cat(indices)


def _nonzero(scales: Tensor) -> Tensor:
    """The scales in fp32, safe to divide by. Where one is zero, every code gives the same value."""
    return scales.float().masked_fill(scales == 0, 1)
