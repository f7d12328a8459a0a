"""Round to nearest, on a searched grid."""

from torch import Tensor

from nybble_kernels.weights import AffineWeight
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.grid import fit_grid
from nybble_quantize.methods.scheme import Scheme


def rtn(weight: Tensor, scheme: Scheme, inputs: InputStatistics) -> AffineWeight:
    grid = fit_grid(weight, scheme, inputs.energy)
    return grid.pack(grid.nearest_codes(weight))
