"""HQQ: keep each group's scale, and move its zero point to minimise a norm of the error that forgives outliers.

Badri and Shaji, "Half-Quadratic Quantization of Large Machine Learning Models" (2023), with its settings.
"""

import torch
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import AffineWeight
from nybble_quantize.methods.grid import full_range, grid_by_chunks, round_to

_NORM = 0.7  # the paper's p
_PENALTIES = [10 * 1.01**step for step in range(20)]  # its beta, at each iteration


def hqq(weight: Tensor, weight_format: WeightFormat) -> AffineWeight:
    """Quantize [N, K] fp32 weights without calibration, to fractional zero points."""
    grid = grid_by_chunks(weight, weight_format, lambda groups: _fit_zeros(groups, weight_format.bits))
    return grid.pack(grid.nearest_codes(weight))


def _fit_zeros(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    scales, zeros = full_range(groups, bits)
    for penalty in _PENALTIES:
        rounded = round_to(groups, scales, zeros, bits).sub_(zeros).mul_(scales)
        errors = groups - rounded
        sizes = errors.abs()
        if sizes.max() ** (2 - _NORM) * penalty > 1:  # otherwise none is an outlier, and powers are slow
            outliers = torch.relu(sizes - sizes ** (_NORM - 1) / penalty).copysign(errors)
            errors -= outliers
        zeros = zeros - errors.mean(-1, keepdim=True) / scales
    return scales, zeros
