"""A decoder as plain data: layers of sublayers, free of any family's spelling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from nybble_model.architecture.layer_embedding import LayerEmbeddingSpec
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Projection, Site
from nybble_model.architecture.state import CacheGroup, PagedState, RecurrentState, State


class MixerSpec(Protocol):
    """What a sublayer does between its norms: attention mixes tokens, and an MLP mixes channels."""

    @property
    def sites(self) -> tuple[Site, ...]:
        """In the order in which they run. The first reads the sublayer's input, and the last writes the residual."""

    @property
    def norms(self) -> list[NormSpec]:
        """Those inside it."""

    @property
    def vectors(self) -> dict[str, int]:
        """The number of elements in each of its tensors that belongs to no norm and no linear module, by name."""

    @property
    def states(self) -> tuple[State, ...]:
        """What it keeps for a request."""


@dataclass(frozen=True, slots=True)
class SublayerSpec:
    """residual + residual_scale * norm_after(mixer(norm_before(residual))).

    Parallel sublayers read one input x. Their contributions a and b join it in one of two ways:

        x + a + b                   GPT-NeoX's attention and MLP; experts and a shared expert
        x + norm_of_sum(a + b)      Gemma 4's MLP, which `starts_sum`, and its experts
    """

    mixer: MixerSpec
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None
    residual_scale: float = 1.0
    parallel: bool = False  # it reads the same input as the sublayer before it, and so does not see what that added
    shares_norm: bool = False  # another sublayer has the same `norm_before`
    starts_sum: bool = False  # its contribution stands in for the residual stream, until a `norm_of_sum`
    norm_of_sum: NormSpec | None = None  # of its contribution plus those of the parallel sublayers before it
    stream_scale: str | None = None  # a tensor [1] that multiplies the whole residual stream after it

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.mixer.sites

    @property
    def norms(self) -> list[NormSpec]:
        outer = [norm for norm in (self.norm_before, self.norm_after, self.norm_of_sum) if norm is not None]
        return outer + self.mixer.norms

    def scale_absorber(self, site: Site) -> NormSpec | Projection | None:
        """The norm or the projection into whose weights a per-channel scale of the site's input can be folded."""
        if site != self.sites[0]:
            return site.linear_in or site.norm_in
        # A router or a gate reads the sublayer's input too, and would have to undo the scale.
        has_other_readers = self.shares_norm or any(other.stays_dense and not other.norm_in for other in self.sites)
        return None if has_other_readers else self.norm_before


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One decoder layer. The layers of a model may differ in everything but the hidden size."""

    name: str  # of its module, such as model.layers.0
    sublayers: tuple[SublayerSpec, ...]

    @property
    def sites(self) -> list[Site]:
        return [site for sublayer in self.sublayers for site in sublayer.sites]

    @property
    def states(self) -> list[PagedState]:
        """What it keeps in the KV cache."""
        return [state for own in self.sublayers for state in own.mixer.states if isinstance(state, PagedState)]

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        return [state for own in self.sublayers for state in own.mixer.states if isinstance(state, RecurrentState)]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The shape and arithmetic of a whole decoder."""

    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tie_word_embeddings: bool
    embedding_scale: float = 1.0
    layer_embedding: LayerEmbeddingSpec | None = None
    logit_cap: float | None = None  # a logit x becomes cap * tanh(x / cap)
    overflows_float16: bool = False  # its residual stream is known to pass 65,504
    fragile_keys: bool = False  # attention scores hang on differences between keys that 16 bits round away

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        """The kinds of state that its layers keep, the widest window first."""
        groups = {state.group for layer in self.layers for state in layer.states}
        return sorted(groups, key=lambda group: group.window or float("inf"), reverse=True)

    @cached_property
    def shared_states(self) -> frozenset[str]:
        """The names of the states that several sublayers read. The first of those writes each."""
        return frozenset(state.name for layer in self.layers for state in layer.states if state.is_borrowed)

    def states(self, layers: Iterable[int]) -> list[PagedState]:
        """The pages that a rank with these layers keeps. A state that several of them read is there once."""
        return list({state.name: state for index in layers for state in self.layers[index].states}.values())

    def recurrent_states(self, layers: Iterable[int]) -> list[RecurrentState]:
        """The recurrent state that a rank with these layers keeps."""
        return [state for index in layers for state in self.layers[index].recurrent_states]

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps recurrent state."""
        return any(layer.recurrent_states for layer in self.layers)

    @property
    def widest_input(self) -> int:
        """The most inputs that any matrix has."""
        return max(site.num_inputs for site in self.sites())

    @property
    def num_idle_parameters(self) -> int:
        """Those of the experts that a token does not go to."""
        count = 0
        for site in self.sites():
            if site.top_k is not None:
                per_expert = sum(each.width * (site.num_inputs + each.linear.bias) for each in site.projections)
                count += (site.num_experts - site.top_k) * per_expert
        return count

    def sites(self) -> Iterator[Site]:
        """Those of all layers, in the order in which they run."""
        for layer in self.layers:
            yield from layer.sites
