"""The spec of a mixture of experts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import ExpertStorage, PerExpert, Place
from nybble_model.architecture.mlp import Activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.spec import LayerSpec
from nybble_model.architecture.splits import ChannelSplit

_MOST_EXPERTS = 4096  # in a layer, far above any model; a damaged count would exhaust memory


def read_num_experts(config: Config, key: str, alias: str | None = None) -> int:
    """The number of a layer's experts. transformers takes it from either key, and which it writes has changed."""
    if alias is None or config.fields.get(alias) is None:
        return config.size(key, at_most=_MOST_EXPERTS)
    num_experts = config.size(alias, at_most=_MOST_EXPERTS)
    if config.size(key, num_experts) != num_experts:
        config.reject(key, f"{alias}, which means the same, is {num_experts}")
    return num_experts


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterSpec:
    """How each token's experts and their weights are chosen. The kernels' `Routing` gives the arithmetic."""

    linear: Linear
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool  # whether the chosen experts' scores are divided by their sum
    scale: float = 1.0  # multiplies every weight
    num_groups: int = 1
    top_groups: int = 1  # the groups within which the experts are chosen
    selection_bias: str | None = None  # a tensor [E] that is added to the scores for choosing, and not for weighting
    expert_scales: str | None = None  # a tensor [E] that multiplies each expert's weight
    other_modules: tuple[str, ...] = ()  # names that some files give `linear` instead


@dataclass(frozen=True, slots=True, kw_only=True)
class ClampedSwigluSpec:
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within +-`limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Gated MLPs, of which a router picks a few for each token. Their outputs are weighted and summed.

    A shared expert, which every token goes to, is an ordinary MLP in a sublayer beside this one.
    """

    name: str  # the stacked matrices are its modules gate_proj, up_proj and down_proj
    hidden_size: int
    intermediate_size: int  # of one expert
    activation: Activation | ClampedSwigluSpec
    router: RouterSpec
    storages: tuple[ExpertStorage, ...]  # those that are read. The first is the published one, which exports write.
    bias: bool = False
    # Where the router and the experts norm the sublayer's input differently:
    router_norm: NormSpec | None = None
    input_norm: NormSpec | None = None

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The router, then the gate and up projections, and then the down projection."""
        router = self.router
        channels = ChannelSplit(self.intermediate_size)

        def stacked(name: str, width: int, split: ChannelSplit | None, prior: float) -> Projection:
            linear = Linear(f"{self.name}.{name}_proj", self.bias)
            return Projection(name=name, linear=linear, width=width, split=split, sensitivity_prior=prior)

        logits = Projection(name="router", linear=router.linear, width=router.num_experts, sensitivity_prior=0)
        gate = stacked("gate", channels.width, channels, 6)
        up = stacked("up", channels.width, channels, 10)
        down = stacked("down", self.hidden_size, None, 14)
        return (
            Site(num_inputs=self.hidden_size, projections=(logits,), stays_dense=True, is_router=True),
            Site(
                num_inputs=self.hidden_size, projections=(gate, up), num_experts=router.num_experts, top_k=router.top_k
            ),
            Site(
                num_inputs=channels.width,
                projections=(down,),
                input_split=channels,
                made_from=(gate, up),
                linear_in=None if isinstance(self.activation, ClampedSwigluSpec) else up,
                num_experts=router.num_experts,
                top_k=router.top_k,
            ),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return [norm for norm in (self.router_norm, self.input_norm) if norm is not None]

    @property
    def vectors(self) -> dict[str, int]:
        names = (self.router.selection_bias, self.router.expert_scales)
        return {name: self.router.num_experts for name in names if name is not None}

    @property
    def states(self) -> tuple[()]:
        return ()

    @property
    def per_expert_storage(self) -> ExpertStorage:
        """The storage with modules for each expert, in which the tools that quantize them write."""
        return next(storage for storage in self.storages if isinstance(storage.gate, PerExpert))

    def stacks(self, storage: ExpertStorage) -> list["Stack"]:
        """Its three stacked matrices, as one of its storages holds them."""
        places = {"gate": storage.gate, "up": storage.up, "down": storage.down}
        return [
            Stack(
                module=projection.linear.module,
                num_experts=site.num_experts,
                expert_shape=(projection.width, site.num_inputs),
                has_bias=self.bias,
                place=places[projection.name],
            )
            for site in self.sites
            if site.is_routed
            for projection in site.projections
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Stack:
    """One projection of all of a layer's experts, and its place in a model's files."""

    module: str
    num_experts: int
    expert_shape: tuple[int, int]  # (N, K). Expert e has rows e * N to (e + 1) * N of the stacked matrix.
    has_bias: bool
    place: Place

    @property
    def shape(self) -> tuple[int, int]:
        """(E * N, K)."""
        return self.num_experts * self.expert_shape[0], self.expert_shape[1]


def experts_of(layer: LayerSpec) -> list[ExpertsSpec]:
    """The layer's mixtures of experts."""
    return [sublayer.mixer for sublayer in layer.sublayers if isinstance(sublayer.mixer, ExpertsSpec)]
