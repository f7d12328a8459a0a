"""Per-layer embeddings: a second table gives each token a vector for every layer, which a sublayer there mixes in."""

from dataclasses import dataclass
from functools import cached_property

from nybble_model.architecture.mlp import Activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import OrderedSplit


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerEmbeddingSpec:
    """table_scale * table[token] + norm(projection(the token's embedding)), with the layers' vectors side by side."""

    table: str  # the module of [vocab_size, total_width]
    projection: str  # the module of [total_width, hidden_size]
    width: int  # of one layer's vector, each of which is normed on its own
    num_layers: int
    table_scale: float
    norm: NormSpec

    @property
    def total_width(self) -> int:
        return self.num_layers * self.width


@dataclass(frozen=True, kw_only=True)
class EmbeddingGateSpec:
    """The mixer output(activation(gate(x)) * the token's embedding for this layer)."""

    layer: int
    hidden_size: int
    width: int
    activation: Activation
    gate: Linear
    output: Linear

    @property
    def channels(self) -> OrderedSplit:
        return OrderedSplit(self.width)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The gate, and then the output."""
        gate = Projection(name="gate", linear=self.gate, width=self.width, split=self.channels, sensitivity_prior=2)
        output = Projection(name="output", linear=self.output, width=self.hidden_size, sensitivity_prior=2)
        return (
            Site(num_inputs=self.hidden_size, projections=(gate,)),
            Site(num_inputs=self.width, projections=(output,), input_split=self.channels, made_from=(gate,)),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return []

    @property
    def vectors(self) -> dict[str, int]:
        return {}

    @property
    def states(self) -> tuple[()]:
        return ()
