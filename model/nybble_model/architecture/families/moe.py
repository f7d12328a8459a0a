"""The parts that Llama's descendants with experts reuse."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import ExpertStorage, fused, per_expert
from nybble_model.architecture.experts import ExpertsSpec, RouterSpec, read_num_experts
from nybble_model.architecture.families import llama
from nybble_model.architecture.mlp import MlpSpec, read_activation
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, MixerSpec, SublayerSpec

KEYS = llama.KEYS | dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"))
HARMLESS = ("output_router_logits", "router_aux_loss_coef")  # settings of training


def router(config: Config, module: str, *, normalize: bool, count_key: str = "num_experts") -> RouterSpec:
    """A softmax over all experts, of which a token takes the best."""
    num_experts = read_num_experts(config, count_key, alias="num_local_experts")
    top_k = config.size("num_experts_per_tok", at_most=num_experts)
    return RouterSpec(linear=Linear(module), num_experts=num_experts, top_k=top_k, normalize=normalize)


def experts(
    config: Config,
    name: str,
    own_router: RouterSpec,
    *,
    size_key: str = "intermediate_size",
    storages: tuple[ExpertStorage, ...] = (),
) -> ExpertsSpec:
    """Gated MLPs. `storages` are the family's own, the published one first.

    Every family is also read with a module for each expert, as quantization tools write it, and fused, as
    transformers holds it in memory.
    """
    return ExpertsSpec(
        name=name,
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size(size_key),
        activation=read_activation(config, "hidden_act"),
        router=own_router,
        storages=(*storages, per_expert(name), fused(name)),
    )


def layer(
    config: Config, name: str, attention: MixerSpec, own_experts: ExpertsSpec, residual_scale: float = 1.0
) -> LayerSpec:
    """Attention and then experts, each after a norm."""
    attention_norm = llama.norm(config, f"{name}.input_layernorm")
    experts_norm = llama.norm(config, f"{name}.post_attention_layernorm")
    sublayers = (
        SublayerSpec(attention, attention_norm, residual_scale=residual_scale),
        SublayerSpec(own_experts, experts_norm, residual_scale=residual_scale),
    )
    return LayerSpec(name, sublayers)


def shared_expert(config: Config, name: str, intermediate_size: int) -> MlpSpec:
    """A gated MLP in the module `name`."""
    return MlpSpec(
        hidden_size=config.size("hidden_size"),
        intermediate_size=intermediate_size,
        activation=read_activation(config, "hidden_act"),
        gate=Linear(f"{name}.gate_proj"),
        up=Linear(f"{name}.up_proj"),
        down=Linear(f"{name}.down_proj"),
    )


def with_shared_expert(own_layer: LayerSpec, shared: MlpSpec) -> LayerSpec:
    """The layer, with an MLP beside its experts that reads their input for every token."""
    beside = replace(own_layer.sublayers[-1], mixer=shared, parallel=True, shares_norm=True)
    return replace(own_layer, sublayers=(*own_layer.sublayers, beside))
