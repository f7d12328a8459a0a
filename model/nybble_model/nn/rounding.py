"""Which matmuls are spared the back end's 8-bit activations."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Experts, Loaded

# Is told a spared matmul's module, its output [num_tokens, N], and the output that rounding would have given.
RoundingObserver = Callable[[str, Tensor, Tensor], None]


@dataclass(frozen=True, slots=True)
class Rounding:
    """The matmuls that take their inputs unrounded. Stacked projections go by the module of the first."""

    spared: Collection[str] = frozenset()
    observer: RoundingObserver | None = None

    def linear(self, ops: Backend[Any], module: str, x: Tensor, layer: Loaded, *, float32: bool = False) -> Tensor:
        """`ops.linear`, for the layer of that module."""
        if module not in self.spared:
            return ops.linear(x, layer, float32=float32)
        exact_layer = ops.without_rounding(layer)
        output = ops.linear(x, exact_layer, float32=float32)
        if self.observer is not None and exact_layer is not layer:
            self.observer(module, output, ops.linear(x, layer, float32=float32))
        return output

    def expert_linear(
        self, ops: Backend[Any], module: str, x: Tensor, experts: Experts[Loaded], routes: Tensor
    ) -> Tensor:
        """`ops.expert_linear`, for the experts of that module."""
        if module not in self.spared:
            return ops.expert_linear(x, experts, routes)
        exact = replace(experts, stacked=ops.without_rounding(experts.stacked))
        output = ops.expert_linear(x, exact, routes)
        if self.observer is not None and exact.stacked is not experts.stacked:
            self.observer(module, output, ops.expert_linear(x, experts, routes))
        return output


NONE_SPARED = Rounding()
