"""The spec of an attention sublayer."""

from dataclasses import dataclass, replace
from functools import cached_property

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rotary
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import HeadSplit
from nybble_model.architecture.state import CacheGroup, PagedState
from nybble_model.errors import NybbleError


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryScaling:
    """Multiplies each query by 1 + beta * ln(1 + position // period), which keeps attention sharp in long texts."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal multi-head attention, in which several query heads may share a KV head.

    Queries, keys and values are projected, normed and clipped, and then the first two are rotated.
    """

    name: str  # of its module
    hidden_size: int
    heads: HeadSplit
    query: Linear
    key: Linear | None  # None if it reads another sublayer's cache
    value: Linear | None  # None for that too, or if the key projection gives the values as well
    output: Linear
    score_scale: float
    rotary: Rotary | None
    rotates_adjacent_pairs: bool = False  # channels 2i and 2i + 1, where most models pair i with i + F
    window: int | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    has_wide_norms: bool = False  # those three span all heads, and not each one
    clip: float | None = None  # the largest magnitude in a query, key or value
    query_scaling: QueryScaling | None = None
    score_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    sinks: str | None = None  # a tensor [num_heads] of logits that join the softmax and have no value
    has_gate: bool = False  # `query` also gives a gate for each channel, whose sigmoid multiplies the heads' result
    cache_owner: str | None = None  # the earlier sublayer whose keys and values it reads, which has the same heads

    def __post_init__(self) -> None:
        assert (self.key is None) == (self.cache_owner is not None)
        assert not (self.rotates_adjacent_pairs and self.norms), "their weights would need reordering too"
        if self.heads.num_heads % self.heads.num_kv_heads:
            raise NybbleError(
                f"config.json has {self.heads.num_heads} attention heads, which "
                f"{self.heads.num_kv_heads} key-value heads cannot share evenly.",
                "Restore the model's original config.json.",
            )

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The queries, with the gates, keys and values that it has, and then the output."""
        heads = self.heads
        kv_heads = replace(heads, of_kv=True)
        order = self._pairs_apart()

        def inner(name: str, linear: Linear, split: HeadSplit, prior: float, order: tuple[int, ...] = ()) -> Projection:
            return Projection(
                name=name, linear=linear, width=split.width, split=split, sensitivity_prior=prior, head_order=order
            )

        queries = [inner("query", self.query, heads, 1, order)]
        if self.has_gate:
            queries.append(inner("gate", self.query, heads, 1))
        keys_and_values: tuple[Projection, ...] = ()
        if self.key is not None and self.value is not None:
            keys_and_values = inner("key", self.key, kv_heads, 1.5, order), inner("value", self.value, kv_heads, 2.5)
        elif self.key is not None:
            keys_and_values = (inner("key", self.key, kv_heads, 4, order),)
        output = Projection(name="output", linear=self.output, width=self.hidden_size, sensitivity_prior=2)
        return (
            Site(num_inputs=self.hidden_size, projections=(*queries, *keys_and_values)),
            Site(num_inputs=heads.width, projections=(output,), input_split=heads, made_from=keys_and_values[-1:]),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return [norm for norm in (self.query_norm, self.key_norm, self.value_norm) if norm is not None]

    @property
    def vectors(self) -> dict[str, int]:
        return {} if self.sinks is None else {self.sinks: self.heads.num_heads}

    @property
    def state(self) -> PagedState:
        name = self.cache_owner or self.name
        return PagedState(name=name, heads=self.heads, group=CacheGroup(self.window), is_borrowed=name != self.name)

    @property
    def states(self) -> tuple[PagedState]:
        return (self.state,)

    def _pairs_apart(self) -> tuple[int, ...]:
        """The order of a head's channels that turns adjacent pairs into the kernels'. It changes no score."""
        if self.rotary is None or not self.rotates_adjacent_pairs:
            return ()
        num_rotated = 2 * len(self.rotary.frequencies)
        return (*range(0, num_rotated, 2), *range(1, num_rotated, 2), *range(num_rotated, self.heads.head_dim))
