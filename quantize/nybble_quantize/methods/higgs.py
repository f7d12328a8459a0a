"""HIGGS: rotated weights are nearly Gaussian, so round them in pairs to the best grid for a Gaussian.

Malinovskii et al., "Pushing the Limits of Large Language Model Quantization via the Linearity Theorem" (2024).
"""

import math
from functools import cache

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.weights import CodebookWeight, WeightFormat
from nybble_quantize.methods.grid import SMALLEST_SCALE, grouped

_REACH = 4.0  # standard deviations that the map covers
_CELLS = 512  # along each side of it
_TRIALS = (1.0, 0.9, 1.1)  # scales to try, relative to a group's RMS


def higgs(weight: Tensor, weight_format: WeightFormat) -> CodebookWeight:
    table, nearest = (tensor.to(weight.device) for tensor in gaussian_grid(weight_format.bits))
    groups = grouped(weight, weight_format.group_size)
    counts = grouped(torch.ones_like(weight[:1]), weight_format.group_size).sum(-1, keepdim=True)
    rms = (groups.square().sum(-1, keepdim=True) / counts).sqrt().clamp_min(SMALLEST_SCALE)

    best_codes, best_scales, best_gain = nearest.new_zeros(1), torch.zeros_like(rms), torch.full_like(rms, -1)
    for trial in _TRIALS:  # round at each, refit the scale to those codes by least squares, and keep the best
        cells = (groups * (_CELLS / 2 / _REACH / trial / rms)).add_(_CELLS / 2).clamp_(0, _CELLS - 1).int()
        codes = nearest.index_select(0, cells[..., 1::2].add(cells[..., ::2], alpha=_CELLS).flatten())
        values = table.index_select(0, codes).view(groups.shape)
        covariance = (values * groups).sum(-1, keepdim=True)
        scales = covariance / values.square_().sum(-1, keepdim=True)
        better = scales * covariance > best_gain
        best_codes = codes.view(*rms.shape[:2], -1).where(better, best_codes)
        best_scales, best_gain = scales.where(better, best_scales), best_gain.maximum(scales * covariance)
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
def gaussian_grid(bits: int) -> tuple[Tensor, Tensor]:
    """[2 ** bits, 2] points, and a map of the plane that holds the nearest for each of its cells.

    Lloyd's algorithm, from a sunflower spiral that already has the ideal density: a Gaussian of variance 2.
    """
    index = torch.arange(2**bits) + 0.5
    radius, angle = (-4 * (1 - index / 2**bits).log()).sqrt(), index * math.pi * (3 - math.sqrt(5))
    table = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).clamp(-_REACH, _REACH)
    points = _cell_centres(_CELLS // 4)
    density = (-points.square().sum(1, keepdim=True) / 2).exp()
    for _ in range(24):
        sums = torch.zeros(2**bits, 3).index_add_(0, _nearest(points, table), torch.cat([points * density, density], 1))
        table = sums[:, :2] / sums[:, 2:]
    return table, _nearest(_cell_centres(_CELLS), table).int()


def _cell_centres(count: int) -> Tensor:
    line = ((torch.arange(count) + 0.5) / count * 2 - 1) * _REACH
    return torch.cartesian_prod(line, line)


def _nearest(points: Tensor, table: Tensor) -> Tensor:
    offsets = table.square().sum(1)
    return torch.cat([torch.addmm(offsets, part, table.T, alpha=-2).min(1).indices for part in points.split(1024)])
