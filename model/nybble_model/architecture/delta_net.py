"""The spec of a gated delta net, the linear attention of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass, replace
from functools import cached_property

from nybble_model.architecture.mlp import Activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import HeadSplit
from nybble_model.architecture.state import ConvState, DeltaState


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """output(norm(delta_rule(q, k, v, a, b)) * silu(z)), where q, k and v first pass a convolution and an activation.

    `Backend.delta_rule` gives the recurrence.
    """

    name: str  # of its module, which also holds `conv1d`, `A_log` and `dt_bias`
    hidden_size: int
    value_heads: HeadSplit  # whose KV heads are those of the queries and the keys
    key_dim: int
    kernel_size: int
    activation: Activation
    qkv: Linear
    z: Linear
    b: Linear
    a: Linear
    norm: NormSpec  # within each value head
    output: Linear

    @property
    def key_heads(self) -> HeadSplit:
        return replace(self.value_heads, head_dim=self.key_dim, of_kv=True)

    @property
    def log_decay_rates(self) -> str:
        """The name of a tensor [value heads]."""
        return f"{self.name}.A_log"

    @property
    def dt_bias(self) -> str:
        """The name of a tensor [value heads]."""
        return f"{self.name}.dt_bias"

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """q, k, v and z; then b and a; then the output.

        b and a are tiny, and an error in a decay compounds over a whole sequence. So they stay dense.
        """

        def inner(name: str, linear: Linear, split: HeadSplit, prior: float) -> Projection:
            return Projection(name=name, linear=linear, width=split.width, split=split, sensitivity_prior=prior)

        query = inner("query", self.qkv, self.key_heads, 1)
        key = inner("key", self.qkv, self.key_heads, 1.5)
        value = inner("value", self.qkv, self.value_heads, 2.5)
        z = inner("z", self.z, self.value_heads, 2)
        one_per_head = replace(self.value_heads, head_dim=1)
        gates = inner("b", self.b, one_per_head, 0), inner("a", self.a, one_per_head, 0)
        output = Projection(name="output", linear=self.output, width=self.hidden_size, sensitivity_prior=2)
        return (
            Site(num_inputs=self.hidden_size, projections=(query, key, value, z)),
            Site(num_inputs=self.hidden_size, projections=gates, stays_dense=True),
            Site(
                num_inputs=self.value_heads.width,
                projections=(output,),
                input_split=self.value_heads,
                made_from=(z,),
                scratch_width=3 * self.conv.num_channels,  # joined, convolved and activated
            ),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return [self.norm]

    @property
    def vectors(self) -> dict[str, int]:
        return self.conv.vectors | dict.fromkeys((self.log_decay_rates, self.dt_bias), self.value_heads.num_heads)

    @property
    def conv(self) -> ConvState:
        parts = self.key_heads, self.key_heads, self.value_heads
        return ConvState(name=f"{self.name}.conv1d", parts=parts, kernel_size=self.kernel_size)

    @property
    def states(self) -> tuple[ConvState, DeltaState]:
        return self.conv, DeltaState(name=self.name, value_heads=self.value_heads, key_dim=self.key_dim)
