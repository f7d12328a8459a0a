"""The spec of multi-head latent attention (DeepSeek-AI, "DeepSeek-V2", 2024)."""

from dataclasses import dataclass
from functools import cached_property

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rotary
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import HeadSplit
from nybble_model.architecture.state import CacheGroup, PagedState


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryBottleneck:
    """A narrow projection and its norm, from which the queries are projected."""

    linear: Linear
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Causal attention whose keys and values are projected from one normed latent for each token.

    A head's query and key each have `nope_dim` channels that are not rotated and then `rope_dim` that are.
    All heads share the rotated key. Only that and the latent are cached.
    """

    name: str  # of its module
    hidden_size: int
    num_heads: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    query_bottleneck: QueryBottleneck | None
    query: Linear  # with a row group for each head
    compression: Linear  # gives the latent and then the rotated key
    latent_norm: NormSpec
    expansion: Linear  # from the latent to each head's unrotated key and then its value
    output: Linear
    score_scale: float
    rotary: Rotary
    rotates_adjacent_pairs: bool

    @property
    def latent_dim(self) -> int:
        return self.latent_norm.width

    def heads(self, head_dim: int) -> HeadSplit:
        """The split of a projection with that many channels for each head."""
        return HeadSplit(num_heads=self.num_heads, num_kv_heads=self.num_heads, head_dim=head_dim)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """All that reads the input; the queries, if they are behind a bottleneck; the expansion; the output."""
        pairs_apart = (*range(0, self.rope_dim, 2), *range(1, self.rope_dim, 2)) if self.rotates_adjacent_pairs else ()

        def by_head(name: str, linear: Linear, head_dim: int, prior: float, order: tuple[int, ...] = ()) -> Projection:
            split = self.heads(head_dim)
            return Projection(
                name=name, linear=linear, width=split.width, split=split, sensitivity_prior=prior, head_order=order
            )

        def whole(name: str, linear: Linear, width: int, prior: float, order: tuple[int, ...] = ()) -> Projection:
            return Projection(name=name, linear=linear, width=width, sensitivity_prior=prior, head_order=order)

        queries = (
            by_head("query", self.query, self.nope_dim, 0.5),
            by_head("rotary_query", self.query, self.rope_dim, 0.5, pairs_apart),
        )
        cached = (
            whole("latent", self.compression, self.latent_dim, 3),
            whole("rotary_key", self.compression, self.rope_dim, 1, pairs_apart),
        )
        bottleneck = self.query_bottleneck
        if bottleneck is None:
            first_sites = [Site(num_inputs=self.hidden_size, projections=(*queries, *cached))]
        else:
            narrow = whole("query_latent", bottleneck.linear, bottleneck.norm.width, 1)
            first_sites = [
                Site(num_inputs=self.hidden_size, projections=(narrow, *cached)),
                Site(num_inputs=narrow.width, projections=queries, norm_in=bottleneck.norm),
            ]

        expanded = by_head("key", self.expansion, self.nope_dim, 0), by_head("value", self.expansion, self.value_dim, 0)
        output = whole("output", self.output, self.hidden_size, 2)
        value_heads = self.heads(self.value_dim)
        return (
            *first_sites,
            Site(
                num_inputs=self.latent_dim,
                projections=expanded,
                norm_in=self.latent_norm,
                stays_dense=True,
                is_absorbed=True,
            ),
            Site(
                num_inputs=value_heads.width,
                projections=(output,),
                input_split=value_heads,
                scratch_width=2 * self.num_heads * self.latent_dim,  # each head's query and result, as latents
            ),
        )

    @property
    def norms(self) -> list[NormSpec]:
        if self.query_bottleneck is None:
            return [self.latent_norm]
        return [self.query_bottleneck.norm, self.latent_norm]

    @property
    def vectors(self) -> dict[str, int]:
        return {}

    @property
    def state(self) -> PagedState:
        heads = HeadSplit(num_heads=self.num_heads, num_kv_heads=1, head_dim=self.latent_dim)
        return PagedState(name=self.name, heads=heads, group=CacheGroup(window=None), rope_dim=self.rope_dim)

    @property
    def states(self) -> tuple[PagedState]:
        return (self.state,)
