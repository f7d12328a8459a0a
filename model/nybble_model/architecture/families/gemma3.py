"""Gemma 3's text models: norms around each sublayer, and a window in most layers, with a RoPE of their own."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import Rope, make_rope
from nybble_model.architecture.spec import LayerSpec, SublayerSpec

_LAYER_TYPES = {"full_attention", "sliding_attention"}


def _norm(config: Config, module: str, width: int | None = None) -> NormSpec:
    return replace(llama.norm(config, module, width), offset=1.0)


def _ropes(config: Config) -> dict[str, Rope]:
    """By layer type. The old spelling's `rope_scaling` applies only to full attention."""
    by_type = config.child("rope_parameters")
    has_flat_keys = bool(by_type.fields.keys() - _LAYER_TYPES)
    has_both_sets = by_type.fields.keys() >= _LAYER_TYPES
    if has_flat_keys and not has_both_sets:  # GPTQModel writes flat keys beside both, and transformers ignores them
        config.reject("rope_parameters", "it must have one set for each layer type")
    scaling: dict[str, object] = config.get("rope_scaling", dict, {})
    if "type" in scaling and "rope_type" not in scaling:
        config.reject("rope_scaling", "its type must be under rope_type, or transformers ignores it")
    full = by_type.get("full_attention", dict, {}) | scaling
    sliding = by_type.get("sliding_attention", dict, {})
    return {
        "full_attention": make_rope(config, full, rope_theta=config.number("rope_theta")),
        "sliding_attention": make_rope(config, sliding, rope_theta=config.number("rope_local_base_freq")),
    }


def _layer(config: Config, name: str, rope: Rope, window: int | None) -> LayerSpec:
    head_dim = config.size("head_dim")
    attention = replace(
        llama.attention(config, name, rope),
        score_scale=config.number("query_pre_attn_scalar") ** -0.5,
        window=window,
        query_norm=_norm(config, f"{name}.self_attn.q_norm", head_dim),
        key_norm=_norm(config, f"{name}.self_attn.k_norm", head_dim),
    )
    first = SublayerSpec(
        attention,
        norm_before=_norm(config, f"{name}.input_layernorm"),
        norm_after=_norm(config, f"{name}.post_attention_layernorm"),
    )
    second = SublayerSpec(
        llama.mlp(config, name, activation_key="hidden_activation"),
        norm_before=_norm(config, f"{name}.pre_feedforward_layernorm"),
        norm_after=_norm(config, f"{name}.post_feedforward_layernorm"),
    )
    return LayerSpec(name, (first, second))


def _build(config: Config) -> Layout:
    ropes = _ropes(config)
    names = llama.layer_names(config)
    period = config.size("sliding_window_pattern")
    usual_types = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(len(names))]
    layers = []
    for name, layer_type in zip(names, llama.layer_types(config, usual_types), strict=True):
        layers.append(_layer(config, name, ropes[layer_type], llama.window(config, layer_type)))
    spec = llama.model(config, layers, ropes["full_attention"].context_length)
    spec = replace(spec, embedding_scale=spec.hidden_size**0.5, final_norm=_norm(config, "model.norm"))
    return Layout(spec, llama.NAMES)


GEMMA3_TEXT = Family(
    build=_build,
    reads={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_parameters": None,
        "rope_scaling": None,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "query_pre_attn_scalar": 256,
        "attention_bias": False,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "layer_types": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    harmless=("_sliding_window_pattern",),
    requires={"attn_logit_softcapping": None, "final_logit_softcapping": None, "use_bidirectional_attention": False},
)
