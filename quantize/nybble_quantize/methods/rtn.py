"""RTN: round each weight to the nearest level, on a searched grid."""

from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import AffineWeight
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid


def rtn(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, portable_grid: bool = False
) -> AffineWeight:
    """Quantize [N, K] fp32 weights one by one. The grid favours the channels whose activations are large."""
    grid = fit_grid(weight, weight_format, inputs.energy, portable_grid=portable_grid)
    return grid.nearest_weight(weight)
