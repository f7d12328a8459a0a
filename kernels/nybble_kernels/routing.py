"""How a router's logits choose a token's experts, and the layout of those choices."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

Scoring = Literal["softmax", "sigmoid"]
SUM_EPS = 1e-20  # added to the sum that normalizes the weights, since every chosen sigmoid may be zero


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Routing:
    """The rule by which `Backend.route` turns a token's E logits into `top_k` experts and their weights.

    1. The scores are the softmax of the logits, or their sigmoids.
    2. Experts are ranked by score plus `selection_bias`. NaN ranks as -inf, and of equals the lowest index is first.
    3. With several groups of consecutive experts, groups are ranked likewise by the sum of their two best.
       Experts outside the best `top_groups` then rank as -inf.
    4. The best `top_k` are chosen, best first. Their weights are their scores, without the bias.
    5. With `normalize`, the weights are divided by their sum plus SUM_EPS.
    6. Each weight is multiplied by `scale`, and by its expert's entry in `expert_scales`.
    """

    scoring: Scoring
    top_k: int
    normalize: bool
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    selection_bias: Tensor | None = None  # [E] fp32
    expert_scales: Tensor | None = None  # [E] fp32

    @property
    def nbytes(self) -> int:
        return sum(vector.nbytes for vector in (self.selection_bias, self.expert_scales) if vector is not None)

    def to(self, device: torch.device) -> "Routing":
        """The same rule on a device."""
        selection_bias = None if self.selection_bias is None else self.selection_bias.to(device)
        expert_scales = None if self.expert_scales is None else self.expert_scales.to(device)
        return replace(self, selection_bias=selection_bias, expert_scales=expert_scales)

    def check(self, num_experts: int) -> None:
        """Raise ValueError unless the rule can choose among this many experts."""
        if self.scoring not in get_args(Scoring):
            raise ValueError(f"no router scores experts by {self.scoring!r}")
        if not 1 <= self.top_groups <= self.num_groups:
            raise ValueError(f"{self.top_groups} of {self.num_groups} groups of experts cannot be chosen")
        group_size, left_over = divmod(num_experts, self.num_groups)
        if left_over or (self.num_groups > 1 and group_size < 2):
            raise ValueError(f"{num_experts} experts do not form {self.num_groups} equal groups of two or more")
        num_candidates = self.top_groups * group_size
        if not 1 <= self.top_k <= num_candidates:
            raise ValueError(f"{self.top_k} of {num_candidates} experts cannot be chosen")
        for vector in (self.selection_bias, self.expert_scales):
            if vector is not None and vector.shape != (num_experts,):
                raise ValueError(f"a router of {num_experts} experts has a vector of shape {list(vector.shape)}")


def split_routes(routes: Tensor) -> tuple[Tensor, Tensor]:
    """The result of `Backend.route` as [num_tokens, top_k] int64 experts and [num_tokens, top_k] fp32 weights."""
    experts, weights = routes.chunk(2, dim=1)
    return experts.long(), weights
