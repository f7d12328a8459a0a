"""What every format's reader returns."""

from typing import Protocol

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight

ALL = slice(None)


class LazyWeight(Protocol):
    """A matrix whose metadata has been checked and whose values are still on disk."""

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs). A transform that pads makes the stored matrix wider than that."""

    @property
    def transform(self) -> InputTransform | None: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def column_step(self) -> int:
        """Stored columns can be cut at multiples of this."""

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight: ...
