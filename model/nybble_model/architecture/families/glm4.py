"""Dense GLM-4: norms around each sublayer, a fused MLP, and RoPE on adjacent pairs in half of each head."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.spec import LayerSpec, SublayerSpec


def _layer(config: Config, name: str, rope: Rope) -> LayerSpec:
    attention = llama.attention(config, name, rope, may_be_partial=True)
    first = SublayerSpec(
        replace(attention, output=replace(attention.output, bias=False), rotates_adjacent_pairs=True),
        norm_before=llama.norm(config, f"{name}.input_layernorm"),
        norm_after=llama.norm(config, f"{name}.post_self_attn_layernorm"),
    )
    second = SublayerSpec(
        llama.fused_mlp(config, name),
        norm_before=llama.norm(config, f"{name}.post_attention_layernorm"),
        norm_after=llama.norm(config, f"{name}.post_mlp_layernorm"),
    )
    return LayerSpec(name, (first, second))


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    spec = llama.model(config, [_layer(config, name, rope) for name in llama.layer_names(config)], rope.context_length)
    return Layout(replace(spec, overflows_float16=True), llama.NAMES)


GLM4 = Family(
    build=_build,
    reads={
        **llama.KEYS,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "rms_norm_eps": 1.5625e-7,
    },
)
