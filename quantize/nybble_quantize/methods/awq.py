"""AWQ: enlarge the weights of the channels whose activations are large, so that rounding them loses less.

Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration" (2023). The
scales are an input transform, so they need no earlier layer to fold into. Rounding is then RTN's.
"""

from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_quantize.calibration.rotation import floored
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.rounding import round_weights
from nybble_quantize.methods.steps import Steps

_EXPONENTS = [-step / 10 for step in range(10)]


def searched_scales(weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, steps: Steps) -> Tensor:
    """The [K] scales of the activations: the power of their RMS that gives these rows the least output error."""

    def loss(scales: Tensor) -> float:
        scaled_inputs = InputStatistics(energy=inputs.energy * scales.square())
        rounded = round_weights(weight / scales, weight_format, scaled_inputs, steps).dequantize()
        return float(inputs.output_energy(rounded * scales - weight).sum())

    rms = floored(inputs.energy).sqrt()
    return min((rms**exponent for exponent in _EXPONENTS), key=loss)
