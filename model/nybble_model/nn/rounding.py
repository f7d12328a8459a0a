"""Which matmuls are spared the back end's 8-bit activations."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded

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


NONE_SPARED = Rounding()
