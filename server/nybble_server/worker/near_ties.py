"""Finds the tokens whose experts rounding could change.

Where a router nearly ties, sound kernels may choose another expert than the reference does, and the token's logits
then differ by far more than rounding. Such tokens say nothing about the kernels.
"""

import torch
from torch import Tensor

from nybble_kernels.reference.experts import route
from nybble_kernels.routing import Routing, split_routes

_NUM_RANDOM_SHIFTS = 16


def is_near_tie(exact: Tensor, rounded: Tensor, routing: Routing, factor: float) -> Tensor:
    """[num_tokens] bool: whether errors `factor` times those of rounding could change a token's experts.

    `exact` and `rounded` are the router's logits, [num_tokens, E], in fp32 and in the server's types.
    """
    squared_errors = (rounded - exact).square().mean(1, keepdim=True)
    margin = factor * squared_errors.clamp_min(squared_errors.nanmedian()).sqrt()
    chosen = _chosen(exact, routing)

    # The worst shift lowers the chosen experts and raises the rest. Random ones also find ties between groups.
    generator = torch.Generator().manual_seed(0)
    random_signs = torch.randint(2, (_NUM_RANDOM_SHIFTS, exact.shape[1]), generator=generator) * 2 - 1
    is_changed = torch.zeros_like(chosen)
    for signs in (1 - 2 * chosen.float(), *random_signs.to(exact.device)):
        is_changed |= _chosen(exact + margin * signs, routing) != chosen
    return is_changed.any(1)


def _chosen(logits: Tensor, routing: Routing) -> Tensor:
    """[num_tokens, E] bool."""
    experts, _ = split_routes(route(logits, routing))
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, experts, True)
