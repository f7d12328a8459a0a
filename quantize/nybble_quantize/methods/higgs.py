"""HIGGS: rotated weights are nearly Gaussian, so round them in pairs to the best codebook for a Gaussian.

Malinovskii et al., "Pushing the Limits of Large Language Model Quantization via the Linearity Theorem" (2024).
"""

import math
from functools import cache

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import CodebookWeight
from nybble_quantize.methods.grid import SMALLEST_SCALE, grouped

# The nearest entry to a pair is looked up in a map of the plane, which is cut into square cells.
_REACH = 4.0  # standard deviations that the map covers
_CELLS = 512  # along each side of it
_TRIAL_SCALES = (1.0, 0.9, 1.1)  # relative to a group's RMS
_NUM_LLOYD_STEPS = 24


def higgs(weight: Tensor, weight_format: WeightFormat) -> CodebookWeight:
    """Quantize [N, K] fp32 weights to a codebook of pairs.

    Each group is rounded at a few scales, the scale is refitted to the codes by least squares, and the best is kept.
    """
    table, cell_codes = gaussian_codebook(weight_format.bits)
    table, cell_codes = table.to(weight.device), cell_codes.to(weight.device)
    groups = grouped(weight, weight_format.group_size)
    group_lengths = grouped(torch.ones_like(weight[:1]), weight_format.group_size).sum(-1, keepdim=True)
    rms = (groups.square().sum(-1, keepdim=True) / group_lengths).sqrt().clamp_min(SMALLEST_SCALE)

    best_codes = cell_codes.new_zeros(1)
    best_scales = torch.zeros_like(rms)
    best_gain = torch.full_like(rms, -1)
    for trial in _TRIAL_SCALES:
        cells_per_unit = _CELLS / 2 / _REACH / trial / rms
        coordinates = (groups * cells_per_unit).add_(_CELLS / 2).clamp_(0, _CELLS - 1).int()
        cells = coordinates[..., 1::2].add(coordinates[..., ::2], alpha=_CELLS)  # one for each pair
        codes = cell_codes.index_select(0, cells.flatten())
        values = table.index_select(0, codes).view(groups.shape)
        covariance = (values * groups).sum(-1, keepdim=True)
        scales = covariance / values.square_().sum(-1, keepdim=True)
        gain = scales * covariance  # the energy that the fit explains
        is_better = gain > best_gain
        best_codes = codes.view(cells.shape).where(is_better, best_codes)
        best_scales = scales.where(is_better, best_scales)
        best_gain = best_gain.maximum(gain)
    codes = best_codes.flatten(1)[:, : ceil_div(weight.shape[1], 2)]
    return CodebookWeight(
        codes=pack_codes(codes.to(torch.uint8), weight_format.bits),
        scales=best_scales[..., 0].half(),
        table=table,
        bits=weight_format.bits,
        group_size=weight_format.group_size,
        num_inputs=weight.shape[1],
    )


@cache
def gaussian_codebook(bits: int) -> tuple[Tensor, Tensor]:
    """The [2 ** bits, 2] codebook for a Gaussian, and the code of the nearest entry for each cell of the map.

    Lloyd's algorithm, from a sunflower spiral that already has the ideal density: a Gaussian of variance 2.
    """
    index = torch.arange(2**bits) + 0.5
    radius = (-4 * (1 - index / 2**bits).log()).sqrt()
    angle = index * math.pi * (3 - math.sqrt(5))  # the golden angle
    table = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).clamp(-_REACH, _REACH)

    points = _cell_centres(_CELLS // 4)
    density = (-points.square().sum(1, keepdim=True) / 2).exp()
    moments = torch.cat([points * density, density], dim=1)
    for _ in range(_NUM_LLOYD_STEPS):  # move each entry to the centre of mass of the points nearest to it
        sums = torch.zeros(2**bits, 3).index_add_(0, _nearest(points, table), moments)
        table = sums[:, :2] / sums[:, 2:]
    return table, _nearest(_cell_centres(_CELLS), table).int()


def _cell_centres(count: int) -> Tensor:
    line = ((torch.arange(count) + 0.5) / count * 2 - 1) * _REACH
    return torch.cartesian_prod(line, line)


def _nearest(points: Tensor, table: Tensor) -> Tensor:
    """The index of the entry nearest to each point."""
    squared_norms = table.square().sum(1)
    indices = []
    for chunk in points.split(1024):
        distances = torch.addmm(squared_norms, chunk, table.T, alpha=-2)  # squared, less the point's own norm
        indices.append(distances.min(1).indices)
    return torch.cat(indices)
