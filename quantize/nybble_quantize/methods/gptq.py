"""GPTQ: round one input channel at a time, and let the channels not yet rounded make up for its error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).
Channels go in order of energy (act-order), but the grid is fixed beforehand (static groups), so the result
is stored in the natural order and needs no permutation at run time.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import AffineWeight
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid

_LAZY_BATCH = 64  # channels whose errors reach the later ones in a single matmul


def gptq(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, portable_grid: bool = False
) -> AffineWeight:
    """Quantize [N, K] fp32 weights with error compensation. `inputs` must have a Hessian."""
    factor = inputs.factor
    natural_order = factor.order.argsort()
    grid = fit_grid(weight, weight_format, factor.variances[natural_order], portable_grid=portable_grid)
    scales = grid.scales.T.contiguous()  # [G, N]
    zeros = grid.zeros.T.contiguous()
    groups = factor.order // weight_format.group_size
    largest_code = 2**weight_format.bits - 1

    errors = weight.T[factor.order].contiguous()  # [K, N]. Until a channel is rounded, its row holds its weights.
    codes = torch.empty_like(errors, dtype=torch.uint8)
    rounder = _choose_rounder(weight)
    for start in range(0, len(errors), _LAZY_BATCH):
        block = slice(start, start + _LAZY_BATCH)
        lower = factor.lower[block, block]
        inverse = torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
        feedback = factor.lower[block, :start] @ errors[:start]
        pending = torch.addmm(errors[block], inverse, feedback)
        rounder(pending, codes[block], inverse.T, groups[block], scales, zeros, largest_code)
        errors[block] -= (codes[block] - zeros[groups[block]]) * scales[groups[block]]
    return grid.pack(codes[natural_order].T)


def round_block(
    pending: Tensor, codes: Tensor, upper: Tensor, groups: Tensor, scales: Tensor, zeros: Tensor, largest_code: int
) -> None:
    """Round the [C, N] weights of a block's channels into `codes`, and leave their errors in `pending`."""
    for k, group in enumerate(groups.tolist()):
        scale, zero = scales[group], zeros[group]
        code = torch.addcdiv(zero, pending[k], scale).round_().clamp_(0, largest_code)
        codes[k] = code
        error = pending[k].addcmul_(code.sub_(zero), scale, value=-1)  # the weight less its rounded value
        error.div_(upper[k, k])
        pending[k + 1 :].addr_(upper[k, k + 1 :], error, alpha=-1)


def _choose_rounder(weight: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int], None]:
    """On a GPU the loop's time would go into launches, so a block is one kernel there."""
    if not weight.is_cuda:
        return round_block
    from nybble_kernels.triton import gptq as kernel

    return kernel.round_block
