"""What every format's reader returns."""

from typing import Protocol

from nybble_kernels.weights import Weight
from nybble_model.sizes import SizedMatrix

ALL = slice(None)


class LazyWeight(SizedMatrix, Protocol):
    """A matrix whose metadata has been checked and whose values are still on disk."""

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight: ...
