"""A matrix in host memory, which can stand wherever one in a checkpoint does."""

from dataclasses import dataclass

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import ALL, Weight


@dataclass(frozen=True, slots=True)
class InMemoryWeight:
    """A weight with its input transform, behind the interface of a `LazyWeight`."""

    weight: Weight
    transform: InputTransform | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K) as the weight is stored."""
        return self.weight.shape

    @property
    def nbytes(self) -> int:
        """The size of the weight's tensors."""
        return self.weight.nbytes

    @property
    def column_step(self) -> int:
        """The whole width, since its columns cannot be cut."""
        return self.shape[1]

    @property
    def is_trellis(self) -> bool:
        """Whether it is a trellis weight."""
        return self.weight.format.type == "trellis"

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Some output channels. Its columns cannot be cut."""
        assert columns.indices(self.shape[1]) == (0, self.shape[1], 1)
        return self.weight.rows(rows)
