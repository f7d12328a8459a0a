"""GPTQ: round one input at a time, and let the inputs not yet rounded make up for its error.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).
InputStatistics go in order of energy (act-order), but the grid is fixed beforehand (static groups), so the result
is stored in the natural order and needs no permutation at run time.
"""

import torch
from torch import Tensor

from nybble_kernels.weights import AffineWeight, WeightFormat
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid

_SPAN = 64  # inputs whose errors reach the later ones in a single matmul


def gptq(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, signed_scales: bool = True
) -> AffineWeight:
    order, upper = inputs.factor.order, inputs.factor.upper
    pivots = upper.diagonal()
    # After compensation, an error e at input k costs (e / pivot[k]) ** 2.
    grid = fit_grid(weight, weight_format, pivots[order.argsort()] ** -2, signed_scales=signed_scales)
    scales, zeros = grid.scales.T.contiguous(), grid.zeros.T.contiguous()
    groups = (order // weight_format.group_size).tolist()

    pending = weight.T[order].contiguous()  # [K, N]
    codes = torch.empty_like(pending, dtype=torch.uint8)
    for start in range(0, len(order), _SPAN):
        end = min(start + _SPAN, len(order))
        for k in range(start, end):
            scale, zero = scales[groups[k]], zeros[groups[k]]
            codes[k] = code = torch.addcdiv(zero, pending[k], scale).round_().clamp_(0, 2**weight_format.bits - 1)
            error = pending[k].addcmul_(code.sub_(zero), scale, value=-1).div_(pivots[k])  # stays in pending[k]
            pending[k + 1 : end].addr_(upper[k, k + 1 : end], error, alpha=-1)
        pending[end:].addmm_(upper[start:end, end:].T, pending[start:end], alpha=-1)
    return grid.pack(codes[order.argsort()].T)
