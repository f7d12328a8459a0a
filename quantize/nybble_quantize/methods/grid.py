"""Chooses each group's scale and zero point, by a search over how much of its range to clip."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import pack_codes
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import AffineWeight
from nybble_quantize.calibration.backends import kernels_for

SMALLEST_SCALE = 2.0**-24  # fp16's least positive value, so that all-zero groups divide safely
_CHUNK_WEIGHTS = 1 << 16  # for each thread: on a CPU a search then runs inside the cache
# By width, the least share of the range that is kept. Few levels gain from more clipping.
_DEEPEST_CLIP = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.95, 8: 0.99}
_NUM_CLIPS = 6

# From [rows, G, group_size] weights to their scales and zeros, each [rows, G, 1].
GroupFit = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, slots=True)
class AffineGrid:
    """The quantization levels of a matrix: a scale and a zero point for each group."""

    weight_format: WeightFormat
    scales: Tensor  # [N, G] fp32, exact in fp16
    zeros: Tensor  # likewise

    def nearest_codes(self, weight: Tensor) -> Tensor:
        """The code of the nearest level to each of [N, K] weights, as fp32."""
        groups = grouped(weight, self.weight_format.group_size)
        codes = round_to(groups, self.scales[..., None], self.zeros[..., None], self.weight_format.bits)
        return codes.flatten(1)[:, : weight.shape[1]]

    def pack(self, codes: Tensor) -> AffineWeight:
        """The packed weight that has these [N, K] codes on this grid."""
        return self._weight(pack_codes(codes.to(torch.uint8), self.weight_format.bits), codes.shape[1])

    def nearest_weight(self, weight: Tensor) -> AffineWeight:
        """The packed weight on this grid that is nearest to [N, K] weights."""
        kernels = kernels_for(weight)
        if kernels is None:
            return self.pack(self.nearest_codes(weight))
        packed = kernels.round_and_pack(weight, self.scales, self.zeros, self.weight_format)
        return self._weight(packed, weight.shape[1])

    def _weight(self, packed: Tensor, num_inputs: int) -> AffineWeight:
        return AffineWeight(
            codes=packed,
            scales=self.scales.half(),
            zeros=self.zeros.half() if self.weight_format.has_zeros else None,
            bits=self.weight_format.bits,
            group_size=self.weight_format.group_size,
            num_inputs=num_inputs,
        )


def fit_grid(weight: Tensor, weight_format: WeightFormat, importance: Tensor, *, portable_grid: bool) -> AffineGrid:
    """The grid with the least squared error on [N, K] weights, where input k counts importance[k] times.

    A `portable_grid` has only positive scales and whole zero points, as other tools' formats need.
    """
    relative = importance[None] / importance.max().clamp_min(1e-30) + 1e-8  # so that no group's sum is zero
    relative = grouped(relative, weight_format.group_size)
    shares = relative / _group_sum(relative)

    if weight_format.has_zeros and portable_grid:
        return grid_by_chunks(
            weight, weight_format, lambda groups: _search_whole_zeros(groups, shares, weight_format.bits)
        )

    signed_scales = not portable_grid
    kernels = kernels_for(weight)
    if kernels is not None:
        padded = grouped(weight, weight_format.group_size).flatten(1)
        clips = _clip_ratios(weight_format.bits)
        scales, zeros = kernels.search_grid(padded, shares.flatten(), weight_format, clips, signed_scales=signed_scales)
        return _rounded_grid(weight_format, scales, zeros)

    def search(groups: Tensor) -> tuple[Tensor, Tensor]:
        if weight_format.has_zeros:
            return _search_asymmetric(groups, shares, weight_format.bits)
        return _search_symmetric(groups, shares, weight_format.bits, signed_scales)

    return grid_by_chunks(weight, weight_format, search)


def grid_by_chunks(weight: Tensor, weight_format: WeightFormat, fit: GroupFit) -> AffineGrid:
    """The grid that `fit` finds for [N, K] weights, a chunk of rows at a time, rounded to fp16."""
    chunk_rows = len(weight)
    if weight.is_cpu:
        chunk_rows = max(1, _CHUNK_WEIGHTS * torch.get_num_threads() // weight.shape[1])
    fits = [fit(chunk) for chunk in grouped(weight, weight_format.group_size).split(chunk_rows)]
    scales = torch.cat([chunk_scales for chunk_scales, _ in fits]).squeeze(-1)
    zeros = torch.cat([chunk_zeros for _, chunk_zeros in fits]).squeeze(-1)
    return _rounded_grid(weight_format, scales, zeros)


def _rounded_grid(weight_format: WeightFormat, scales: Tensor, zeros: Tensor) -> AffineGrid:
    scales = scales.abs().clamp_min(SMALLEST_SCALE).copysign(scales)
    return AffineGrid(weight_format, scales.half().float(), zeros.half().float())


def full_range(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The scales and zeros of min-max quantization, with each group's range widened to hold 0."""
    low = groups.amin(-1, keepdim=True).clamp_max(0)
    high = groups.amax(-1, keepdim=True).clamp_min(0)
    scales = ((high - low) / (2**bits - 1)).clamp_min(SMALLEST_SCALE)
    return scales, -low / scales


def round_to(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """The nearest codes, as fp32."""
    return (groups * scales.reciprocal()).add_(zeros).round_().clamp_(0, 2**bits - 1)


def grouped(x: Tensor, group_size: int) -> Tensor:
    """[N, K] as [N, G, group_size], with a short last group padded with zeros."""
    num_missing = -x.shape[1] % group_size
    if num_missing:
        x = pad(x, (0, num_missing))
    return x.reshape(len(x), -1, group_size)


def _group_sum(groups: Tensor) -> Tensor:
    return groups.sum(-1, keepdim=True)


def _clip_ratios(bits: int) -> list[float]:
    """The shares of a group's range to try keeping, from all of it down."""
    return [1 - (1 - _DEEPEST_CLIP[bits]) * step / (_NUM_CLIPS - 1) for step in range(_NUM_CLIPS)]


def _search_symmetric(groups: Tensor, shares: Tensor, bits: int, signed_scales: bool) -> tuple[Tensor, Tensor]:
    """Round on each clipped range, refit the scale to those codes by least squares, and keep the best.

    Without a zero point there is one more level below 0 than above. A negative scale turns it to the longer side.
    """
    middle = 2 ** (bits - 1)
    below = -groups.amin(-1, keepdim=True)
    above = groups.amax(-1, keepdim=True)
    full_scale = torch.maximum(below / middle, above / (middle - 1)).clamp_min(SMALLEST_SCALE)
    if signed_scales:
        turned = torch.maximum(above / middle, below / (middle - 1)).clamp_min(SMALLEST_SCALE)
        full_scale = full_scale.where(full_scale <= turned, -turned)

    best_scale = full_scale
    least_error = torch.full_like(full_scale, torch.inf)
    for ratio in _clip_ratios(bits):
        scale = full_scale * ratio
        unrounded = groups * scale.reciprocal()
        codes = unrounded.round().clamp_(-middle, middle - 1)
        residuals = unrounded.sub_(codes)
        weighted_codes = codes * shares
        covariance = _group_sum(residuals * weighted_codes)
        stretch = covariance / _group_sum(weighted_codes.mul_(codes)).clamp_min(1e-30)  # of the scale, by the refit
        error = (_group_sum(residuals.square_().mul_(shares)) - stretch * covariance) * ratio**2
        best_scale = best_scale.where(least_error <= error, scale * (1 + stretch))
        least_error = least_error.minimum(error)
    return best_scale, torch.full_like(best_scale, middle)


def _search_asymmetric(groups: Tensor, shares: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The same search, with the zero point refitted too: a weighted regression of the weights on their codes."""
    full_scale, full_zero = full_range(groups, bits)
    mean = _group_sum(groups * shares)
    deviations = (groups - mean) * shares

    best_scale, best_zero = full_scale, full_zero
    best_gain = torch.zeros_like(mean)
    for ratio in _clip_ratios(bits):
        codes = round_to(groups, full_scale * ratio, full_zero, bits)
        code_mean = _group_sum(codes * shares)
        centred_codes = codes.sub_(code_mean)
        covariance = _group_sum(centred_codes * deviations)
        scale = covariance / _group_sum(centred_codes.square_().mul_(shares))
        zero = code_mean - mean / scale
        gain = scale * covariance  # the variance that the fit explains; NaN where all codes are equal
        is_better = (gain > best_gain) & (zero >= 0) & (zero < 2**bits - 1)
        best_scale = scale.where(is_better, best_scale)
        best_zero = zero.where(is_better, best_zero)
        best_gain = gain.where(is_better, best_gain)
    return best_scale, best_zero


def _search_whole_zeros(groups: Tensor, shares: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The same search with the zero point fixed at a whole code, as other tools' formats store it."""
    full_scale, full_zero = full_range(groups, bits)
    zero = full_zero.round()
    best_scale = full_scale
    best_gain = torch.zeros_like(full_scale)
    for ratio in _clip_ratios(bits):
        levels = round_to(groups, full_scale * ratio, zero, bits).sub_(zero)
        weighted_levels = levels * shares
        covariance = _group_sum(weighted_levels * groups)
        scale = covariance / _group_sum(weighted_levels.mul_(levels))
        gain = scale * covariance  # the energy that the fit explains; NaN where every level is 0
        best_scale = scale.where(gain > best_gain, best_scale)
        best_gain = best_gain.fmax(gain)
    return best_scale, zero
