"""Where the matrices of a layer's experts lie in a model's files.

Inside nybble, one projection of all E experts is one stacked matrix [E * N, K] under one module's name. Published
models keep it in one of two ways, which readers and exports both take from the descriptions here.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PerExpert:
    """An ordinary linear module for each expert, such as `mlp.experts.7.gate_proj`."""

    parent: str
    name: str

    def module(self, expert: int) -> str:
        """The module of one expert."""
        return f"{self.parent}.{expert}.{self.name}"


@dataclass(frozen=True, slots=True)
class Fused:
    """One tensor [E, outputs, K] for all experts, whose outputs may be those of several projections.

    in turn        g g g g u u u u
    interleaved    g u g u g u g u
    """

    tensor: str
    index: int = 0  # of this projection, among those in the tensor
    num_projections: int = 1
    interleaved: bool = False
    transposed: bool = False  # stored [E, K, outputs]

    @property
    def bias_tensor(self) -> str:
        """The tensor [E, outputs] of the biases, if the experts have any."""
        return f"{self.tensor}_bias"

    def outputs(self, width: int) -> slice:
        """Which of the tensor's outputs are the `width` of this projection."""
        if self.interleaved:
            return slice(self.index, None, self.num_projections)
        return slice(self.index * width, (self.index + 1) * width)

    def shape(self, num_experts: int, expert_shape: tuple[int, int]) -> tuple[int, int, int]:
        """The shape of the whole tensor, given one expert's (N, K) in this projection."""
        width, num_inputs = expert_shape
        if self.transposed:
            return num_experts, num_inputs, self.num_projections * width
        return num_experts, self.num_projections * width, num_inputs


Place = PerExpert | Fused


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertStorage:
    """One way in which files hold the three projections of a layer's experts."""

    gate: Place
    up: Place
    down: Place


def per_expert(parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> ExpertStorage:
    """Three modules for each expert, under `parent` and the expert's number."""
    return ExpertStorage(gate=PerExpert(parent, gate), up=PerExpert(parent, up), down=PerExpert(parent, down))


def fused(
    parent: str,
    gate_up: str = "gate_up_proj",
    down: str = "down_proj",
    *,
    interleaved: bool = False,
    transposed: bool = False,
) -> ExpertStorage:
    """Two tensors under `parent`. By default they are as transformers has them in memory."""
    return ExpertStorage(
        gate=Fused(f"{parent}.{gate_up}", 0, 2, interleaved, transposed),
        up=Fused(f"{parent}.{gate_up}", 1, 2, interleaved, transposed),
        down=Fused(f"{parent}.{down}", transposed=transposed),
    )
