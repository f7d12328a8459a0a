"""HQQ: keep each group's scale, and move its zero to minimise a norm of the error that forgives outliers.

Badri and Shaji, "Half-Quadratic Quantization of Large Machine Learning Models" (2023), with its settings.
"""

import torch
from torch import Tensor

from nybble_kernels.weights import AffineWeight, WeightFormat
from nybble_quantize.methods.grid import full_range, grid_by_chunks, round_to

_NORM = 0.7
_PENALTIES = [10 * 1.01**step for step in range(20)]


def hqq(weight: Tensor, weight_format: WeightFormat) -> AffineWeight:
    def fit(groups: Tensor) -> tuple[Tensor, Tensor]:
        scales, zeros = full_range(groups, weight_format.bits)
        for penalty in _PENALTIES:
            misses = groups - round_to(groups, scales, zeros, weight_format.bits).sub_(zeros).mul_(scales)
            sizes = misses.abs()
            if sizes.max() ** (2 - _NORM) * penalty > 1:  # otherwise none is an outlier, and powers are slow
                misses -= torch.relu(sizes - sizes ** (_NORM - 1) / penalty).copysign(misses)
            zeros = zeros - misses.mean(-1, keepdim=True) / scales
        return scales, zeros

    grid = grid_by_chunks(weight, weight_format, fit)
    return grid.pack(grid.nearest_codes(weight))
