"""Chooses each group's scale and zero, by a search over how much of its range to clip."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import pack_codes
from nybble_kernels.weights import AffineWeight, WeightFormat

SMALLEST_SCALE = 2.0**-24  # fp16's least positive value, so that all-zero groups divide safely
_CHUNK_WEIGHTS = 1 << 16  # on a CPU a search then runs inside the cache
# The least share of the range that is kept. Few levels gain from more clipping.
_DEEPEST_CLIP = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.95, 8: 0.99}
_NUM_CLIPS = 6


@dataclass(frozen=True, slots=True)
class AffineGrid:
    weight_format: WeightFormat
    scales: Tensor  # [N, G] fp32, exact in fp16
    zeros: Tensor  # likewise

    def nearest_codes(self, weight: Tensor) -> Tensor:
        groups = grouped(weight, self.weight_format.group_size)
        codes = round_to(groups, self.scales[..., None], self.zeros[..., None], self.weight_format.bits)
        return codes.flatten(1)[:, : weight.shape[1]]

    def pack(self, codes: Tensor) -> AffineWeight:
        return AffineWeight(
            codes=pack_codes(codes.to(torch.uint8), self.weight_format.bits),
            scales=self.scales.half(),
            zeros=self.zeros.half() if self.weight_format.has_zeros else None,
            bits=self.weight_format.bits,
            group_size=self.weight_format.group_size,
            num_inputs=codes.shape[1],
        )


def fit_grid(weight: Tensor, weight_format: WeightFormat, importance: Tensor, *, signed_scales: bool) -> AffineGrid:
    """Minimise the squared error of weight [N, K], with input k counted importance[k] times."""
    importance = grouped(importance[None] / importance.max().clamp_min(1e-30) + 1e-8, weight_format.group_size)
    shares = importance / importance.sum(-1, keepdim=True)

    def search(groups: Tensor) -> tuple[Tensor, Tensor]:
        if weight_format.has_zeros:
            return _search_with_zeros(groups, shares, weight_format)
        return _search_scales(groups, shares, weight_format, signed_scales)

    return grid_by_chunks(weight, weight_format, search)


def grid_by_chunks(
    weight: Tensor, weight_format: WeightFormat, fit: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> AffineGrid:
    """`fit` takes [rows, G, group_size] weights to their scales and zeros, each [rows, G, 1]."""
    step = max(1, _CHUNK_WEIGHTS * torch.get_num_threads() // weight.shape[1]) if weight.is_cpu else len(weight)
    found = [fit(chunk) for chunk in grouped(weight, weight_format.group_size).split(step)]
    scales, zeros = (torch.cat(parts)[..., 0] for parts in zip(*found, strict=True))
    return AffineGrid(
        weight_format, scales.abs().clamp_min(SMALLEST_SCALE).copysign(scales).half().float(), zeros.half().float()
    )


def full_range(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The scales and zeros of grids that reach from each group's least weight to its greatest, and hold 0."""
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    scales = ((high - low) / (2**bits - 1)).clamp_min(SMALLEST_SCALE)
    return scales, -low / scales


def round_to(groups: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    return (groups * scales.reciprocal()).add_(zeros).round_().clamp_(0, 2**bits - 1)


def grouped(x: Tensor, group_size: int) -> Tensor:
    padding = -x.shape[1] % group_size
    return (pad(x, (0, padding)) if padding else x).reshape(len(x), -1, group_size)


def _clips(bits: int) -> list[float]:
    return [1 - (1 - _DEEPEST_CLIP[bits]) * step / (_NUM_CLIPS - 1) for step in range(_NUM_CLIPS)]


def _search_scales(
    groups: Tensor, shares: Tensor, weight_format: WeightFormat, signed_scales: bool
) -> tuple[Tensor, Tensor]:
    """Round on each clipped range, refit the scale to those codes by least squares, and keep the best.

    Without a zero point there is one more level below 0 than above. A negative scale turns it to the longer side.
    """
    middle = 2 ** (weight_format.bits - 1)
    below, above = -groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    full = torch.maximum(below / middle, above / (middle - 1)).clamp_min(SMALLEST_SCALE)
    if signed_scales:
        turned = torch.maximum(above / middle, below / (middle - 1)).clamp_min(SMALLEST_SCALE)
        full = full.where(full <= turned, -turned)
    best, least = full, torch.full_like(full, torch.inf)
    for kept in _clips(weight_format.bits):
        steps = groups * (full * kept).reciprocal()
        codes = steps.round().clamp_(-middle, middle - 1)
        misses, weighted = steps.sub_(codes), codes * shares
        lean = (misses * weighted).sum(-1, keepdim=True)
        stretch = lean / weighted.mul_(codes).sum(-1, keepdim=True).clamp_min(1e-30)
        error = (misses.square_().mul_(shares).sum(-1, keepdim=True) - stretch * lean) * kept**2
        best, least = best.where(least <= error, full * kept * (1 + stretch)), least.minimum(error)
    return best, torch.full_like(best, middle)


def _search_with_zeros(groups: Tensor, shares: Tensor, weight_format: WeightFormat) -> tuple[Tensor, Tensor]:
    """The same, with the zero refitted too."""
    best_scale, best_zero = full_scale, full_zero = full_range(groups, weight_format.bits)
    mean = (groups * shares).sum(-1, keepdim=True)
    deviations = (groups - mean) * shares
    best_gain = torch.zeros_like(mean)
    for kept in _clips(weight_format.bits):
        codes = round_to(groups, full_scale * kept, full_zero, weight_format.bits)
        code_mean = (codes * shares).sum(-1, keepdim=True)
        covariance = (codes.sub_(code_mean) * deviations).sum(-1, keepdim=True)
        scale = covariance / codes.square_().mul_(shares).sum(-1, keepdim=True)
        zero = code_mean - mean / scale
        gain = scale * covariance  # the variance that the fit explains; NaN where all codes are equal
        better = (gain > best_gain) & (zero >= 0) & (zero < 2**weight_format.bits - 1)
        best_scale, best_zero = scale.where(better, best_scale), zero.where(better, best_zero)
        best_gain = gain.where(better, best_gain)
    return best_scale, best_zero
