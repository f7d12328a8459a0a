"""The statistics of each expert's inputs. They are made one expert at a time, so only one Hessian is held."""

from dataclasses import dataclass

from torch import Tensor

from nybble_kernels.reference.experts import choices_by_expert
from nybble_kernels.routing import split_routes
from nybble_kernels.transform import InputTransform
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator

_POOLED_TOKENS_PER_INPUT = 0.5  # the layer's pooled statistics count as this many of an expert's own tokens


@dataclass(frozen=True, slots=True)
class _Share:
    """An expert's part of a batch."""

    batch: Tensor  # [num_rows, K]
    rows: Tensor  # [num_choices] indices
    factors: Tensor  # [num_choices, 1]


class ExpertInputs:
    """What a site of experts read, kept on the host."""

    def __init__(self, num_experts: int) -> None:
        self._shares: list[list[_Share]] = [[] for _ in range(num_experts)]

    @property
    def num_experts(self) -> int:
        return len(self._shares)

    @property
    def num_unreached(self) -> int:
        """The experts that no token went to."""
        return sum(not shares for shares in self._shares)

    def add(self, batch: Tensor, factors: Tensor, routes: Tensor) -> None:
        """Keep a batch, which has a row and a factor for each token, or for each of its choices."""
        router_weights = split_routes(routes)[1].reshape(-1, 1)
        choices_per_row = len(router_weights) // len(batch)
        for expert, choices in choices_by_expert(routes):
            rows = choices // choices_per_row
            self._shares[expert].append(_Share(batch, rows, factors[rows] * router_weights[choices]))

    def statistics(self, expert: int, transform: InputTransform | None, pooled: InputStatistics) -> InputStatistics:
        """Those of an expert's tokens, weighted by the router. The fewer they are, the more it leans on `pooled`.

        The result is behind the transform, as `pooled` must be.
        """
        assert pooled.hessian is not None
        width, device = len(pooled.energy), pooled.energy.device
        sums = StatisticsAccumulator(width, device)
        for share in self._shares[expert]:
            sums.add((share.batch[share.rows] * share.factors).to(device))
        own = sums.finish().transformed(transform, in_place=True)
        assert own.hessian is not None
        num_pooled = max(1, int(_POOLED_TOKENS_PER_INPUT * width))
        num_tokens = own.num_tokens + num_pooled
        hessian = own.hessian.lerp_(pooled.hessian, num_pooled / num_tokens)
        return InputStatistics(energy=hessian.diagonal(), hessian=hessian, num_tokens=num_tokens)
