"""What is done to a layer's input before it meets the weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class InputTransform:
    """In this order: gather, scale, rotate. K is the width of the result, which is that of the weights."""

    gather: Tensor | None = None  # [K] int32: the input column that each one takes; -1 takes a zero
    scale: Tensor | None = None  # [K] fp32
    hadamard: int = 1  # each run of this many columns times Sylvester's Hadamard matrix over sqrt(hadamard)

    def __post_init__(self) -> None:
        if self.hadamard not in [2**power for power in range(13)]:
            raise ValueError(f"hadamard is {self.hadamard}, not a power of two up to 4096")

    @property
    def nbytes(self) -> int:
        return sum(vector.nbytes for vector in (self.gather, self.scale) if vector is not None)

    def width(self, num_inputs: int) -> int:
        """K, for an input of `num_inputs` columns."""
        width = num_inputs if self.gather is None else len(self.gather)
        assert width % self.hadamard == 0 and (self.scale is None or len(self.scale) == width)
        return width

    def to(self, device: torch.device) -> "InputTransform":
        gather, scale = (None if part is None else part.to(device) for part in (self.gather, self.scale))
        return replace(self, gather=gather, scale=scale)

    @property
    def kind(self) -> object:
        """Equal for transforms that do the same."""
        return self.hadamard, *(None if part is None else part.tolist() for part in (self.gather, self.scale))
