"""What the sublayers of one forward pass share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from nybble_kernels.backend import Cache, KVCache, SlotCache
from nybble_kernels.batch import Batch
from nybble_model.architecture.rope import Rotary
from nybble_model.architecture.sites import Projection, Site
from nybble_model.nn.rounding import NONE_SPARED, Rounding


@dataclass(frozen=True, slots=True)
class SiteInput:
    """What a site reads.

    The values are [num_tokens, K]. At the experts' down projection each of a token's choices has its own, so they
    are [num_tokens, top_k * K].
    """

    values: Tensor
    routes: Tensor | None = None  # at a site of experts, the result of `Backend.route`


# Is told a site, its input, and the output of each of its projections. Experts' outputs are [num_tokens, top_k * N],
# and not yet weighted by the router.
SiteObserver = Callable[[Site, SiteInput, list[Tensor]], None]
# Is given the first of some projections that share a transformed input, that input, and their outputs. It returns
# those outputs with each token's LoRA adapter added.
AddAdapters = Callable[[Projection, Tensor, list[Tensor]], list[Tensor]]


@dataclass(frozen=True, slots=True)
class StepContext:
    """The batch and the state of one forward pass."""

    batch: Batch
    caches: Mapping[str, Cache]  # by the name of the state
    observer: SiteObserver | None = None
    rounding: Rounding = NONE_SPARED
    adapters: AddAdapters | None = None
    routes: Tensor | None = None  # if given, experts follow these in place of their routers' choices
    angles: dict[Rotary, Tensor] = field(default_factory=dict)  # filled in by the first sublayer that needs each
    layer_embeddings: dict[int, Tensor] = field(default_factory=dict)  # [num_tokens, width], by the layer's index
    # This step's keys and values of each cache that several sublayers read, by the name of the state:
    shared_kv: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # Those of them that an earlier pipeline stage made. Their first reader here writes them to this stage's cache.
    unwritten_kv: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def pages(self, name: str) -> KVCache:
        """The cache of a paged state."""
        cache = self.caches[name]
        assert isinstance(cache, KVCache)
        return cache

    def slots(self, name: str) -> SlotCache:
        """The cache of a recurrent state."""
        cache = self.caches[name]
        assert isinstance(cache, SlotCache)
        return cache
