"""Qwen3-Next, and Qwen3.5 and later: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.architecture.families import llama, moe, mtp, qwen_moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.mlp import read_activation
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, MixerSpec, SublayerSpec
from nybble_model.architecture.splits import HeadSplit


def norm(config: Config, module: str, width: int | None = None) -> NormSpec:
    """An RMSNorm whose weight is stored less one, as all are but the one inside a delta net."""
    return replace(llama.norm(config, module, width), offset=1.0)


def attention(config: Config, layer: str, rope: Rope) -> AttentionSpec:
    """Attention with head norms, RoPE on a part of each head, and a gate on its result."""
    own = llama.attention(config, layer, rope, may_be_partial=True)
    return replace(
        own,
        query=replace(own.query, num_row_groups=own.heads.num_heads),
        has_gate=True,
        query_norm=norm(config, f"{own.name}.q_norm", own.heads.head_dim),
        key_norm=norm(config, f"{own.name}.k_norm", own.heads.head_dim),
    )


def _delta_net(config: Config, layer: str) -> DeltaNetSpec:
    name = f"{layer}.linear_attn"
    config.choice("output_gate_type", ["silu", "swish"], None)
    heads = HeadSplit(
        num_heads=config.size("linear_num_value_heads"),
        num_kv_heads=config.size("linear_num_key_heads"),
        head_dim=config.size("linear_value_head_dim"),
    )
    if heads.num_heads % heads.num_kv_heads:
        config.reject("linear_num_key_heads", f"they must share the {heads.num_heads} value heads evenly")
    return DeltaNetSpec(
        name=name,
        hidden_size=config.size("hidden_size"),
        value_heads=heads,
        key_dim=config.size("linear_key_head_dim"),
        kernel_size=config.size("linear_conv_kernel_dim"),
        activation=read_activation(config, "hidden_act"),
        qkv=Linear(f"{name}.in_proj_qkv"),
        z=Linear(f"{name}.in_proj_z"),
        b=Linear(f"{name}.in_proj_b"),
        a=Linear(f"{name}.in_proj_a"),
        norm=llama.norm(config, f"{name}.norm", heads.head_dim),
        output=Linear(f"{name}.out_proj"),
    )


def _fused_delta_net(config: Config, layer: str) -> DeltaNetSpec:
    """Qwen3-Next has two modules for those four, and groups the rows of both by key head."""
    own = _delta_net(config, layer)
    qkvz = Linear(f"{own.name}.in_proj_qkvz", num_row_groups=own.value_heads.num_kv_heads)
    ba = replace(qkvz, module=f"{own.name}.in_proj_ba")
    return replace(own, qkv=qkvz, z=qkvz, b=ba, a=ba)


def layer(config: Config, name: str, mixer: MixerSpec, *, has_experts: bool) -> LayerSpec:
    """Attention or a delta net, and then an MLP, or experts beside a gated shared one."""
    first = SublayerSpec(mixer, norm(config, f"{name}.input_layernorm"))
    second_norm = norm(config, f"{name}.post_attention_layernorm")
    if not has_experts:
        return LayerSpec(name, (first, SublayerSpec(llama.mlp(config, name), second_norm)))

    router = moe.router(config, f"{name}.mlp.gate", normalize=config.flag("norm_topk_prob", True))
    experts = moe.experts(config, f"{name}.mlp.experts", router, size_key="moe_intermediate_size")
    shared = moe.shared_expert(config, f"{name}.mlp.shared_expert", config.size("shared_expert_intermediate_size"))
    shared = replace(shared, output_gate=Linear(f"{name}.mlp.shared_expert_gate"))
    return moe.with_shared_expert(LayerSpec(name, (first, SublayerSpec(experts, second_norm))), shared)


def _build(
    delta_net: Callable[[Config, str], DeltaNetSpec], has_experts: Callable[[Config, int], bool], config: Config
) -> Layout:
    rope = llama.rope(config)
    names = llama.layer_names(config)
    interval = config.size("full_attention_interval")
    usual_types = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(len(names))]
    types = llama.hybrid_layer_types(config, usual_types, "linear_attention")
    layers = []
    for index, name in enumerate(names):
        mixer = attention(config, name, rope) if types[index] == "full_attention" else delta_net(config, name)
        layers.append(layer(config, name, mixer, has_experts=has_experts(config, index)))
    spec = llama.model(config, layers, rope.context_length)
    layout = Layout(replace(spec, final_norm=norm(config, "model.norm")), llama.NAMES)
    ends_in_experts = has_experts(config, len(names) - 1)
    return mtp.with_mtp_module(
        layout, lambda name: layer(config, name, attention(config, name, rope), has_experts=ends_in_experts)
    )


# RoPE's three axes are for images. In text a token's position is the same on all, which leaves plain RoPE.
_KEYS = llama.KEYS | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "output_gate_type": None,
}
_MOE_KEYS = {
    **moe.KEYS,
    **_KEYS,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_REQUIRED = {"attn_output_gate": True}

QWEN3_5_TEXT = Family(build=partial(_build, _delta_net, lambda config, index: False), reads=_KEYS, requires=_REQUIRED)
QWEN3_5_MOE_TEXT = Family(
    build=partial(_build, _delta_net, lambda config, index: True),
    reads=_MOE_KEYS,
    harmless=moe.HARMLESS,
    requires=_REQUIRED,
)
QWEN3_NEXT = Family(
    build=partial(_build, _fused_delta_net, qwen_moe.has_experts),
    reads=_MOE_KEYS | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
    harmless=moe.HARMLESS,
    requires=_REQUIRED,
)
