"""The spec of an attention sublayer."""

from dataclasses import dataclass, replace
from functools import cached_property

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rotary
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import HeadSplit
from nybble_model.architecture.state import CacheGroup, PagedState
from nybble_model.errors import NybbleError


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal multi-head attention, in which several query heads may share a KV head."""

    name: str  # of its module
    hidden_size: int
    heads: HeadSplit
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    score_scale: float
    rotary: Rotary | None
    window: int | None = None
    query_norm: NormSpec | None = None  # within each head, before the rotation
    key_norm: NormSpec | None = None

    def __post_init__(self) -> None:
        if self.heads.num_heads % self.heads.num_kv_heads:
            raise NybbleError(
                f"config.json has {self.heads.num_heads} attention heads, which "
                f"{self.heads.num_kv_heads} key-value heads cannot share evenly.",
                "Restore the model's original config.json.",
            )

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The queries, keys and values, and then the output."""
        heads = self.heads
        kv_heads = replace(heads, of_kv=True)
        query = Projection(name="query", linear=self.query, width=heads.width, split=heads, sensitivity_prior=1)
        key = Projection(name="key", linear=self.key, width=kv_heads.width, split=kv_heads, sensitivity_prior=1.5)
        value = Projection(name="value", linear=self.value, width=kv_heads.width, split=kv_heads, sensitivity_prior=2.5)
        output = Projection(name="output", linear=self.output, width=self.hidden_size, sensitivity_prior=2)
        return (
            Site(num_inputs=self.hidden_size, projections=(query, key, value)),
            Site(num_inputs=heads.width, projections=(output,), input_split=heads, made_from=(value,)),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return [norm for norm in (self.query_norm, self.key_norm) if norm is not None]

    @property
    def vectors(self) -> dict[str, int]:
        return {}

    @property
    def state(self) -> PagedState:
        return PagedState(name=self.name, heads=self.heads, group=CacheGroup(self.window))
