"""Sampling in torch, on the logits' device."""

import torch
from torch import Tensor

from nybble_kernels.backend import Draw


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """[rows, vocab] fp32 -> [rows] int64, as `Backend.sample` specifies."""
    best, tokens = logits.max(dim=1)
    if any(draw.temperature > 0 for draw in draws):
        settings = torch.tensor(draws, dtype=torch.float64, device=logits.device)
        temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]  # each [rows, 1]
        # Weights are probabilities relative to the likeliest token's, so each filter is a least weight to keep.
        scaled = (logits - best[:, None]) / temperature.clamp_min(1e-30).float()
        weights = scaled.exp().nan_to_num(0.0)
        least_kept = min_p.float()
        if any(draw.top_k > 0 or draw.top_p < 1 for draw in draws):
            least_kept = torch.maximum(_least_in_nucleus(weights, top_k, top_p), least_kept)

        mass = _cumulative_mass(weights, least_kept)
        drawn = (mass <= uniform * mass[:, -1:]).sum(1)
        tokens = torch.where(temperature[:, 0] > 0, drawn, tokens)
    return torch.where(best.isfinite(), tokens, -1)


def _least_in_nucleus(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the least weight that top-k and then top-p keep."""
    vocab_size = weights.shape[1]
    ranked = weights.sort(dim=1, descending=True).values
    k = torch.where(top_k > 0, top_k, vocab_size).clamp_max(vocab_size).long()
    kth = ranked.gather(1, k - 1)
    mass = _cumulative_mass(ranked, kth)
    last_in_nucleus = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.maximum(kth, ranked.gather(1, last_in_nucleus))


def _cumulative_mass(weights: Tensor, least_kept: Tensor) -> Tensor:
    kept = torch.where(weights >= least_kept, weights, 0.0)
    return kept.cumsum(1, dtype=torch.float64)
