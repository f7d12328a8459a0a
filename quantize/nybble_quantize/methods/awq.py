"""AWQ: enlarge the weights of the channels whose inputs are large, so that rounding harms them less.

Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration" (2023). The
scales are an input transform, so they need no earlier layer to fold into. Rounding is then RTN's.
"""

from torch import Tensor

from nybble_kernels.weights import WeightFormat
from nybble_quantize.calibration.rotation import floored
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.rtn import rtn


def searched_scales(weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics) -> Tensor:
    """[K] factors for the inputs: the power of their size that loses least of the outputs of these rows."""

    def loss(scales: Tensor) -> float:
        rounded = rtn(
            weight / scales, weight_format, InputStatistics(energy=inputs.energy * scales.square())
        ).dequantize()
        return float(inputs.output_energy(rounded * scales - weight).sum())

    sizes = floored(inputs.energy).sqrt()
    return min((sizes ** (-step / 10) for step in range(10)), key=loss)
