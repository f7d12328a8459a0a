"""GLM-4.5 to 4.7: dense layers first, and then experts with a sigmoid router, beside a shared expert."""

from dataclasses import replace
from functools import partial

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.experts import RouterSpec
from nybble_model.architecture.families import llama, moe, mtp
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.spec import LayerSpec, MixerSpec


def _attention(config: Config, layer: str, rope: Rope) -> AttentionSpec:
    attention = llama.attention(config, layer, rope, may_be_partial=True)
    attention = replace(attention, output=replace(attention.output, bias=False))
    return llama.with_head_norms(config, attention) if config.flag("use_qk_norm") else attention


def _router(config: Config, module: str) -> RouterSpec:
    router = moe.router(config, module, normalize=config.flag("norm_topk_prob"), count_key="n_routed_experts")
    num_groups = config.size("n_group")
    group_size, left_over = divmod(router.num_experts, num_groups)
    if left_over or group_size < 2:
        config.reject("n_group", f"{router.num_experts} experts must form that many equal groups of two or more")
    top_groups = config.size("topk_group", at_most=num_groups)
    if top_groups * group_size < router.top_k:
        config.reject("topk_group", f"that many groups hold fewer than a token's {router.top_k} experts")
    return replace(
        router,
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor"),
        num_groups=num_groups,
        top_groups=top_groups,
        selection_bias=f"{module}.e_score_correction_bias",
    )


def layer_with_experts(config: Config, name: str, attention: MixerSpec) -> LayerSpec:
    """The attention, and then experts beside a shared one."""
    router = _router(config, f"{name}.mlp.gate")
    experts = moe.experts(config, f"{name}.mlp.experts", router, size_key="moe_intermediate_size")
    shared_size = experts.intermediate_size * config.size("n_shared_experts")
    shared = moe.shared_expert(config, f"{name}.mlp.shared_experts", shared_size)
    return moe.with_shared_expert(moe.layer(config, name, attention, experts), shared)


def _layer(config: Config, name: str, rope: Rope, *, has_experts: bool) -> LayerSpec:
    attention = _attention(config, name, rope)
    return layer_with_experts(config, name, attention) if has_experts else llama.layer(config, name, attention)


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    num_dense = config.get("first_k_dense_replace", int, 0)
    names = llama.layer_names(config)
    layers = [_layer(config, name, rope, has_experts=index >= num_dense) for index, name in enumerate(names)]
    layout = Layout(llama.model(config, layers, rope.context_length), llama.NAMES)
    return mtp.with_next_layer(config, layout, partial(_layer, config, rope=rope, has_experts=len(names) > num_dense))


GLM4_MOE = Family(
    build=_build,
    reads={
        **moe.KEYS,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": None,
        "n_routed_experts": None,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        **mtp.KEYS,
    },
    harmless=moe.HARMLESS,
)
