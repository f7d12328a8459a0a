"""Trellis-coded quantization, with GPTQ's error feedback inside the search.

The code is in nybble_kernels/trellis.py. Its lanes are independent, so they are searched one at a time, by the beam of
beam.py, and each lane's errors move the targets of the lanes after it. That fixes the order of the inputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.packing import pack_codes
from nybble_kernels.trellis import CODES, LANES, TrellisCode
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import TrellisWeight
from nybble_quantize.calibration.backends import kernels_for
from nybble_quantize.calibration.statistics import HessianFactor, InputStatistics
from nybble_quantize.methods.beam import lane_values, search_lane
from nybble_quantize.methods.grid import grouped
from nybble_quantize.methods.steps import DEFAULT_NUM_PATHS, PATH_COUNTS

# By width and then by number of paths, as measured on Gaussian weights: the size of the weights in units of the best
# scale, and the signal-to-noise ratio in dB.
_SPREADS = {
    2: (5.31, 5.73, 5.95, 6.06, 6.1, 6.11),
    3: (4.36, 4.62, 4.79, 4.91, 4.98, 5.01),
    4: (3.98, 4.37, 4.56, 4.72, 4.8, 4.85),
    5: (7.62, 8.21, 8.62, 8.82, 8.93, 8.97),
    6: (15.7, 16.4, 16.9, 17.1, 17.1, 17.1),
}
_DECIBELS = {
    2: (9.4, 10.14, 10.59, 10.84, 10.94, 10.95),
    3: (14.82, 15.72, 16.24, 16.55, 16.69, 16.7),
    4: (20.44, 21.41, 22.02, 22.4, 22.6, 22.71),
    5: (26.0, 27.14, 27.79, 28.18, 28.37, 28.45),
    6: (31.7, 32.85, 33.45, 33.78, 33.92, 33.98),
}
_GAUSSIAN_SIXTH_MOMENT = 15
_LEAST_ENERGY = 1e-3  # of the mean. An input that seems dead still gets weights near its own.

LaneSearch = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor, TrellisCode, int], Tensor]  # as `search_lane`


def trellis(
    weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics, *, num_paths: int = DEFAULT_NUM_PATHS
) -> TrellisWeight:
    """Quantize [N, K] fp32 weights, with error feedback if `inputs` has a Hessian. Time grows with `num_paths`."""
    assert weight_format.type == "trellis" and num_paths in PATH_COUNTS
    code, group_size = CODES[weight_format.bits], weight_format.group_size
    order = _lane_order(weight.shape[1], weight.device)
    if inputs.hessian is None:
        lower = None
        variances = inputs.energy[order] / inputs.energy.mean().clamp_min(1e-30) + _LEAST_ENERGY
    else:
        factor = lane_factor(inputs)
        lower, variances = factor.lower, factor.variances

    spread = _SPREADS[code.bits][PATH_COUNTS.index(num_paths)]
    stored_scales = (_group_sizes(weight, variances[order.argsort()], group_size) / spread).half()
    scales = stored_scales.float()
    kernels = kernels_for(weight, portable=True)
    if kernels is None:
        symbols = _search_by_lanes(weight, scales, group_size, variances, lower, code, num_paths)
    else:
        symbols = kernels.search_trellis(weight, scales, group_size, variances, lower, code, num_paths)
    return TrellisWeight(
        codes=pack_codes(symbols, code.bits),
        scales=stored_scales,
        bits=code.bits,
        group_size=group_size,
        num_inputs=weight.shape[1],
    )


def lane_factor(inputs: InputStatistics) -> HessianFactor:
    """The factor of the Hessian that `trellis` uses."""
    return inputs.factor_in(_lane_order(len(inputs.energy), inputs.energy.device))


def _lane_order(num_inputs: int, device: torch.device) -> Tensor:
    """The inputs as they are searched: all of lane 0, then lane 1, and so on. It is the same for every format."""
    return (torch.arange(num_inputs, device=device) % LANES).argsort(stable=True)


def typical_error(bits: int, num_paths: int = DEFAULT_NUM_PATHS) -> float:
    """The mean squared error on Gaussian weights of variance 1, in long groups."""
    return float(10 ** (-_DECIBELS[bits][PATH_COUNTS.index(num_paths)] / 10))


def _group_sizes(weight: Tensor, importance: Tensor, group_size: int) -> Tensor:
    """[N, G]: how large each group's weights are, which for Gaussian ones is their standard deviation.

    The code's values thin out and then end at about 3 deviations, so the largest weights decide the best scale. On real
    matrices the sixth moment gave 2% less error than the second.
    """
    shares = grouped(importance[None], group_size)
    shares = shares / (shares.sum(2, keepdim=True) * _GAUSSIAN_SIXTH_MOMENT)
    moments = grouped(weight, group_size).square().pow_(3).mul_(shares).sum(2)
    return moments.double().pow_(1 / 6).float()  # in fp32, torch's vector and scalar roots differ in the last bit


def _search_by_lanes(
    weight: Tensor,
    scales: Tensor,
    group_size: int,
    variances: Tensor,
    lower: Tensor | None,
    code: TrellisCode,
    num_paths: int,
) -> Tensor:
    """The [N, K] uint8 symbols, for [N, G] scales. `variances` and `lower` are in the lanes' order."""
    search = _choose_searcher(weight)
    num_inputs = weight.shape[1]
    groups = torch.arange(num_inputs, device=weight.device) // group_size
    symbols = torch.empty_like(weight, dtype=torch.uint8)
    errors = weight.new_empty(0 if lower is None else num_inputs, len(weight))  # [K, N], in the lanes' order
    start = 0
    for lane in range(min(LANES, num_inputs)):
        weights = weight[:, lane::LANES].T.contiguous()
        lane_scales = scales.T[groups[lane::LANES]].contiguous()
        own = slice(start, start + len(weights))
        if lower is None:
            found = search(weights, weights, lane_scales, None, variances[own], code, num_paths)
        else:
            targets = torch.addmm(weights, lower[own, :start], errors[:start])
            found = search(weights, targets, lane_scales, lower[own, own], variances[own], code, num_paths)
            errors[own] = weights - lane_scales * lane_values(found, code)
        symbols[:, lane::LANES] = found.T
        start = own.stop
    return symbols


def _choose_searcher(weight: Tensor) -> LaneSearch:
    """On a GPU the reference's time would go into launches, so a window of steps is one kernel there."""
    if not weight.is_cuda:
        return search_lane
    from nybble_kernels.triton import trellis_search as kernel

    return kernel.search_lane
