"""The tensor ranks that compute one layer together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.planning.sharding import TensorRank

# Overwrites a tensor with its sum over the tensor ranks.
AllReduce = Callable[[Tensor], None]


@dataclass(frozen=True, slots=True)
class TensorGroup:
    """A rank's place among the tensor ranks of its stage, and its way to reach them."""

    rank: TensorRank
    all_reduce: AllReduce | None

    def sum(self, ops: Backend[Any], x: Tensor) -> Tensor:
        """The sum of every rank's x, which must be an op's whole output."""
        if self.rank.size == 1:
            return x
        assert self.all_reduce is not None
        return ops.communicate(x, self.all_reduce)


ALONE = TensorGroup(TensorRank(), None)
