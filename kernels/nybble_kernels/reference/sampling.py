"""Sampling in torch, on the logits' device."""

import torch
from torch import Tensor

from nybble_kernels.backend import Draw


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """[rows, vocab] fp32 -> [rows] int64, as `Backend.sample` specifies."""
    best, tokens = logits.max(dim=1)
    if any(draw.temperature > 0 for draw in draws):
        settings = torch.tensor(draws, dtype=torch.float64, device=logits.device)
        temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]
        weights = ((logits - best[:, None]) / temperature.clamp_min(1e-30).float()).exp().nan_to_num(0.0)
        floor = min_p.float()
        if any(draw.top_k > 0 or draw.top_p < 1 for draw in draws):
            ranked, vocab_size = weights.sort(dim=1, descending=True).values, logits.shape[1]
            kth = ranked.gather(1, torch.where(top_k > 0, top_k, vocab_size).clamp_max(vocab_size).long() - 1)
            mass = (ranked * (ranked >= kth)).cumsum(1, dtype=torch.float64)
            nucleus = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
            floor = torch.maximum(torch.maximum(kth, nucleus), floor)

        mass = (weights * (weights >= floor)).cumsum(1, dtype=torch.float64)
        drawn = (mass <= uniform * mass[:, -1:]).sum(1)
        tokens = torch.where(temperature[:, 0] > 0, drawn, tokens)
    return torch.where(best.isfinite(), tokens, -1)
