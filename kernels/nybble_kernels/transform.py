"""The input transform of a linear layer: gather, per-channel scale, Hadamard rotation."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_HADAMARD_SIZES = tuple(2**power for power in range(13))


@dataclass(frozen=True, slots=True, kw_only=True)
class InputTransform:
    """A gather, a per-channel scale and a Hadamard rotation of activations, in that order. Each is optional.

    K is the width of the result, which is that of the weights.
    """

    gather: Tensor | None = None  # [K] int32: the input column that each one takes; -1 takes a zero
    scale: Tensor | None = None  # [K] fp32
    hadamard: int = 1  # each run of this many columns times Sylvester's Hadamard matrix over sqrt(hadamard)

    def __post_init__(self) -> None:
        if self.hadamard not in _HADAMARD_SIZES:
            raise ValueError(f"hadamard is {self.hadamard}, not a power of two up to 4096")

    @property
    def nbytes(self) -> int:
        return sum(vector.nbytes for vector in (self.gather, self.scale) if vector is not None)

    def width(self, num_inputs: int) -> int:
        """The width K of the result, for an input of `num_inputs` columns."""
        width = num_inputs if self.gather is None else len(self.gather)
        assert width % self.hadamard == 0 and (self.scale is None or len(self.scale) == width)
        return width

    def to(self, device: torch.device) -> "InputTransform":
        """The same transform on a device."""
        gather = None if self.gather is None else self.gather.to(device)
        scale = None if self.scale is None else self.scale.to(device)
        return replace(self, gather=gather, scale=scale)

    @property
    def kind(self) -> object:
        """Equal for transforms that do the same."""
        gather = None if self.gather is None else self.gather.tolist()
        scale = None if self.scale is None else self.scale.tolist()
        return self.hadamard, gather, scale
