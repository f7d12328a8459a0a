"""GPTQ: round one input channel at a time, and let the channels not yet rounded make up for its error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).
Channels go in order of energy (act-order), but the grid is fixed beforehand (static groups), so the result
is stored in the natural order and needs no permutation at run time.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.weights import AffineWeight, WeightFormat
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid

_LAZY_BATCH = 64  # channels whose errors reach the later ones in a single matmul


def gptq(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, portable_grid: bool = False
) -> AffineWeight:
    """Quantize [N, K] fp32 weights with error compensation. `inputs` must have a Hessian."""
    order, upper = inputs.factor.order, inputs.factor.upper
    natural_order = order.argsort()
    pivots = upper.diagonal()
    importance = pivots[natural_order] ** -2  # after compensation, an error e at channel k costs (e / pivot[k]) ** 2
    grid = fit_grid(weight, weight_format, importance, portable_grid=portable_grid)
    scales = grid.scales.T.contiguous()  # [G, N]
    zeros = grid.zeros.T.contiguous()
    groups = order // weight_format.group_size
    largest_code = 2**weight_format.bits - 1

    pending = weight.T[order].contiguous()  # [K, N]. Once a channel is rounded, its row holds its error.
    codes = torch.empty_like(pending, dtype=torch.uint8)
    rounder = _choose_rounder(weight)
    for start in range(0, len(order), _LAZY_BATCH):
        block = slice(start, start + _LAZY_BATCH)
        later = slice(block.stop, None)
        rounder(pending[block], codes[block], upper[block, block], groups[block], scales, zeros, largest_code)
        pending[later].addmm_(upper[block, later].T, pending[block], alpha=-1)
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
