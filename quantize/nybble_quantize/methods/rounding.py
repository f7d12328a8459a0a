"""Chooses the rounding method for a matrix.

A method is a pure function from a weight [N, K] in fp32 and its input statistics to a packed weight.
Rows are independent, so a caller may pass them in any chunks.
"""

from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import Weight
from nybble_quantize.calibration.statistics import HessianFactor, InputStatistics
from nybble_quantize.methods.blocks import group_factor, round_blocks
from nybble_quantize.methods.gptq import gptq
from nybble_quantize.methods.higgs import higgs
from nybble_quantize.methods.hqq import hqq
from nybble_quantize.methods.rtn import rtn
from nybble_quantize.methods.steps import Steps
from nybble_quantize.methods.trellis import lane_factor, trellis


def uses_hessian(inputs: InputStatistics, steps: Steps) -> bool:
    """Whether rounding is GPTQ's. An embedding has no Hessian unless sensitivities were measured, and gets RTN."""
    return steps.rounding == "gptq" and inputs.hessian is not None


def feedback_factor(weight_format: WeightFormat, inputs: InputStatistics, steps: Steps) -> HessianFactor:
    """The factor of the Hessian that rounding to this format uses.

    Each method takes the inputs in an order of its own, so a site that mixes methods needs a factor for each.
    """
    if steps.gguf_blocks:
        return group_factor(inputs, weight_format.group_size)
    if weight_format.type == "trellis":
        return lane_factor(inputs)
    return inputs.factor


def round_weights(weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, steps: Steps) -> Weight:
    """Quantize [N, K] fp32 weights by the method that the format and the steps call for."""
    known = inputs if uses_hessian(inputs, steps) else InputStatistics(energy=inputs.energy)
    if steps.gguf_blocks:
        return round_blocks(weight, weight_format, known)
    if weight_format.type == "codebook":
        return higgs(weight, weight_format)
    if weight_format.type == "trellis":
        return trellis(weight, weight_format, known, num_paths=steps.num_paths)
    if steps.rounding == "hqq":
        return hqq(weight, weight_format)
    if uses_hessian(inputs, steps):
        return gptq(weight, weight_format, inputs, portable_grid=steps.portable_grid)
    return rtn(weight, weight_format, inputs, portable_grid=steps.portable_grid)
