"""The spec of an MLP sublayer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nybble_model.architecture.config import Config
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import ChannelSplit

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_activation(config: Config, key: str) -> Activation:
    """The activation function that a key names in transformers' spelling."""
    name = config.get(key, str, None)
    if name not in _ACTIVATIONS:
        config.unsupported(key)
    return _ACTIVATIONS[name]


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    gate: Linear | None = None
    up: Linear
    down: Linear
    output_gate: Linear | None = None  # one logit for each token, whose sigmoid multiplies the result

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The gate and up projections, then any output gate, and then the down projection."""
        channels = ChannelSplit(self.intermediate_size)

        def widening(name: str, linear: Linear, prior: float) -> Projection:
            return Projection(name=name, linear=linear, width=channels.width, split=channels, sensitivity_prior=prior)

        inner: tuple[Projection, ...]
        if self.gate is None:
            inner = (widening("up", self.up, 16),)
        else:
            inner = (widening("gate", self.gate, 6), widening("up", self.up, 10))
        down = Projection(name="down", linear=self.down, width=self.hidden_size, sensitivity_prior=14)
        gate_sites = []
        if self.output_gate is not None:
            logit = Projection(name="output_gate", linear=self.output_gate, width=1, sensitivity_prior=0)
            gate_sites.append(Site(num_inputs=self.hidden_size, projections=(logit,), stays_dense=True))
        return (
            Site(num_inputs=self.hidden_size, projections=inner),
            *gate_sites,
            Site(
                num_inputs=channels.width,
                projections=(down,),
                input_split=channels,
                made_from=inner,
                linear_in=None if self.gate is None else inner[-1],
            ),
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
