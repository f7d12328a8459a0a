"""Chooses each group's scale and zero, by a search over how much of its range to clip."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import pack_codes
from nybble_kernels.weights import AffineWeight
from nybble_quantize.recipe import Scheme

_SMALLEST_SCALE = 2.0**-24  # fp16's least positive value, so that all-zero groups divide safely
_CHUNK_WEIGHTS = 1 << 18  # on a CPU the search then runs inside the cache
_DEEPEST_CLIP = {2: 0.45, 3: 0.65, 4: 0.8, 5: 0.9, 6: 0.95}  # the share of the range kept; few levels gain from more
_NUM_CLIPS = 6


@dataclass(frozen=True, slots=True)
class Grid:
    scheme: Scheme
    scales: Tensor  # [N, G] fp32, exact in fp16
    zeros: Tensor  # likewise

    def nearest_codes(self, weight: Tensor) -> Tensor:
        groups = _grouped(weight, self.scheme.group_size)
        codes = _round(groups, self.scales[..., None], self.zeros[..., None], 2**self.scheme.bits - 1)
        return codes.flatten(1)[:, : weight.shape[1]]

    def pack(self, codes: Tensor) -> AffineWeight:
        return AffineWeight(
            codes=pack_codes(codes.to(torch.uint8), self.scheme.bits),
            scales=self.scales.half(),
            zeros=self.zeros.half() if self.scheme.has_zeros else None,
            bits=self.scheme.bits,
            group_size=self.scheme.group_size,
            num_inputs=codes.shape[1],
        )


def fit_grid(weight: Tensor, scheme: Scheme, importance: Tensor | None) -> Grid:
    """Minimise the squared error of weight [N, K], with input k counted importance[k] times if given."""
    groups = _grouped(weight, scheme.group_size)
    if not scheme.has_zeros:
        middle = 2 ** (scheme.bits - 1)
        scales = _storable(groups.abs().amax(-1) / (middle - 1))
        return Grid(scheme, scales, torch.full_like(scales, middle))
    if importance is None:
        importance = torch.ones_like(weight[0])
    importance = _grouped(importance[None] / importance.max().clamp_min(1e-30) + 1e-8, scheme.group_size)
    step = max(1, _CHUNK_WEIGHTS // weight.shape[1]) if weight.is_cpu else len(weight)
    found = [_search(chunk, importance, scheme.bits) for chunk in groups.split(step)]
    scales, zeros = (torch.cat(parts)[..., 0] for parts in zip(*found, strict=True))
    return Grid(scheme, scales, zeros)


def _search(groups: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round on each clipped range, refit scale and zero to those codes by least squares, and keep the best."""
    top = 2**bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    full_scale = ((high - low) / top).clamp_min(_SMALLEST_SCALE)
    full_zero = -low / full_scale

    shares = importance / importance.sum(-1, keepdim=True)
    mean = (groups * shares).sum(-1, keepdim=True)
    deviations = (groups - mean) * shares
    best_scale, best_zero, best_gain = full_scale, full_zero, torch.zeros_like(mean)
    for kept in torch.linspace(1, _DEEPEST_CLIP[bits], _NUM_CLIPS).tolist():
        codes = _round(groups, full_scale * kept, full_zero, top)
        code_mean = (codes * shares).sum(-1, keepdim=True)
        covariance = (codes.sub_(code_mean) * deviations).sum(-1, keepdim=True)
        scale = covariance / codes.square_().mul_(shares).sum(-1, keepdim=True)
        zero = code_mean - mean / scale
        gain = scale * covariance  # the variance that the fit explains; NaN where all codes are equal
        better = (gain > best_gain) & (zero >= 0) & (zero <= top)
        best_scale, best_zero = scale.where(better, best_scale), zero.where(better, best_zero)
        best_gain = gain.where(better, best_gain)
    return _storable(best_scale), best_zero.half().float()


def _round(groups: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    return (groups * scales.reciprocal()).add_(zeros).round_().clamp_(0, top)


def _storable(scales: Tensor) -> Tensor:
    return scales.clamp_min(_SMALLEST_SCALE).half().float()


def _grouped(x: Tensor, group_size: int) -> Tensor:
    padding = -x.shape[1] % group_size
    return (pad(x, (0, padding)) if padding else x).reshape(len(x), -1, group_size)
