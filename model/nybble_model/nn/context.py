"""What the sublayers of one forward pass share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from nybble_kernels.backend import KVCache
from nybble_kernels.batch import Batch
from nybble_model.architecture.rope import Rotary
from nybble_model.architecture.sites import Site
from nybble_model.nn.rounding import NONE_SPARED, Rounding

# Is told a site, its input [num_tokens, K], and the output of each of its projections.
SiteObserver = Callable[[Site, Tensor, list[Tensor]], None]


@dataclass(frozen=True, slots=True)
class StepContext:
    """The batch and the state of one forward pass."""

    batch: Batch
    caches: Mapping[str, KVCache]  # by the name of the state
    observer: SiteObserver | None = None
    rounding: Rounding = NONE_SPARED
    angles: dict[Rotary, Tensor] = field(default_factory=dict)  # filled in by the first sublayer that needs each
