"""Gemma 3's text models: Gemma 2 with norms on queries and keys in place of caps, and a RoPE for each layer type."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import gemma2, llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import read_ropes_by_layer_type


def _build(config: Config) -> Layout:
    ropes = read_ropes_by_layer_type(
        config, full_theta=config.number("rope_theta"), sliding_theta=config.number("rope_local_base_freq")
    )
    names = llama.layer_names(config)
    types = llama.periodic_layer_types(config, period=config.size("sliding_window_pattern"))
    head_dim = config.size("head_dim")
    layers = []
    for name, layer_type in zip(names, types, strict=True):
        attention = replace(
            gemma2.attention(config, name, ropes[layer_type], layer_type),
            query_norm=gemma2.norm(config, f"{name}.self_attn.q_norm", head_dim),
            key_norm=gemma2.norm(config, f"{name}.self_attn.k_norm", head_dim),
        )
        layers.append(gemma2.layer(config, name, attention))
    spec = gemma2.model(config, layers, ropes["full_attention"].context_length)
    return Layout(replace(spec, overflows_float16=True), llama.NAMES)


GEMMA3_TEXT = Family(
    build=_build,
    reads={
        **gemma2.KEYS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_parameters": None,
        "rope_scaling": None,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6,
    },
    harmless=("_sliding_window_pattern",),
    requires={"attn_logit_softcapping": None, "final_logit_softcapping": None, "use_bidirectional_attention": False},
    has_ropes_by_layer_type=True,
)
