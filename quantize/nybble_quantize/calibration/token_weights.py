"""How much each token counts in a site's statistics.

A token's energy says little about how much it matters. A window's first token, the attention sink, can hold 99% of a
site's energy, or almost none, and every later token depends on it. So all count alike, and the first ones for more.
"""

from torch import Tensor

_FIRST_TOKENS_SHARE = 0.1  # of the other tokens' weight


def token_factors(x: Tensor, positions: Tensor) -> Tensor:
    """[num_tokens, 1] factors for the rows of a site's input. A token's weight is the square of its new length."""
    is_first = positions == 0
    first_weight: Tensor = (_FIRST_TOKENS_SHARE * len(positions) / is_first.sum()).clamp_min(1)
    lengths: Tensor = x.norm(dim=1)
    factors = first_weight.where(is_first, 1).sqrt() / lengths
    return factors.where(lengths > 0, 0)[:, None]
