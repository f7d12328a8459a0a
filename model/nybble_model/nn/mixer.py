"""What every kind of sublayer provides."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from nybble_model.architecture.sites import Site
from nybble_model.nn.context import SiteInput, StepContext

# Applies a site's matrices to its input, and gives the output of each of its projections.
Project = Callable[[Site, SiteInput], list[Tensor]]


class Mixer(Protocol):
    """The arithmetic between a sublayer's first norm and its last site.

    It holds no matrix but an absorbed one. It calls `project`, so that sharding and calibration need not know its kind.
    """

    @property
    def nbytes(self) -> int:
        """Of its own norms and other small tensors."""

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        """[num_tokens, hidden_size] -> the input of the site that writes the residual."""
