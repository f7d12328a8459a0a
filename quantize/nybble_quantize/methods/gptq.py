"""GPTQ: round one input channel at a time, and let the channels not yet rounded make up for its error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).
Channels go in order of energy (act-order), but the grid is fixed beforehand (static groups), so the result
is stored in the natural order and needs no permutation at run time.
"""

import torch
from torch import Tensor

from nybble_kernels.weights import AffineWeight, WeightFormat
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid

_LAZY_BATCH = 64  # channels whose errors reach the later ones in a single matmul


def gptq(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, signed_scales: bool = True
) -> AffineWeight:
    """Quantize [N, K] fp32 weights with error compensation. `inputs` must have a Hessian."""
    order, upper = inputs.factor.order, inputs.factor.upper
    natural_order = order.argsort()
    pivots = upper.diagonal()
    importance = pivots[natural_order] ** -2  # after compensation, an error e at channel k costs (e / pivot[k]) ** 2
    grid = fit_grid(weight, weight_format, importance, signed_scales=signed_scales)
    scales = grid.scales.T.contiguous()  # [G, N]
    zeros = grid.zeros.T.contiguous()
    groups = (order // weight_format.group_size).tolist()
    largest_code = 2**weight_format.bits - 1

    pending = weight.T[order].contiguous()  # [K, N]. Once a channel is rounded, its row holds its error.
    codes = torch.empty_like(pending, dtype=torch.uint8)
    for start in range(0, len(order), _LAZY_BATCH):
        end = min(start + _LAZY_BATCH, len(order))
        for k in range(start, end):
            scale, zero = scales[groups[k]], zeros[groups[k]]
            code = torch.addcdiv(zero, pending[k], scale).round_().clamp_(0, largest_code)
            codes[k] = code
            error = pending[k].addcmul_(code.sub_(zero), scale, value=-1)  # the weight less its rounded value
            error.div_(pivots[k])
            pending[k + 1 : end].addr_(upper[k, k + 1 : end], error, alpha=-1)
        pending[end:].addmm_(upper[start:end, end:].T, pending[start:end], alpha=-1)
    return grid.pack(codes[natural_order].T)
