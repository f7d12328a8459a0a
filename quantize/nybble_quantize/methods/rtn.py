"""Round to nearest, on a searched grid."""

from torch import Tensor

from nybble_kernels.weights import AffineWeight
from nybble_quantize.grid import fit_grid
from nybble_quantize.recipe import Scheme


def rtn(weight: Tensor, scheme: Scheme, energy: Tensor | None) -> AffineWeight:
    """`energy` [K] is a guess at the mean square of each input."""
    grid = fit_grid(weight, scheme, energy)
    return grid.pack(grid.nearest_codes(weight))
