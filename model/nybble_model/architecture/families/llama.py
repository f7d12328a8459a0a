"""Llama, and Mistral, which adds a sliding window."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout, Names
from nybble_model.architecture.rope import context_length, read_rotary
from nybble_model.architecture.spec import ModelSpec

NAMES = Names(
    prefix="model.",
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    block="model.layers.{}",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    linears={
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
    },
    skippable=("*.rotary_emb.inv_freq",),
)


def llama_like(config: Config, *, context: int, head_dim: int | None = None) -> ModelSpec:
    """The fields that Llama's descendants share. The arguments are the family's defaults."""
    config.require("rope_interleaved", False)
    num_heads, num_layers = config.size("num_attention_heads"), config.num_layers("num_hidden_layers")
    head_dim = config.size("head_dim", head_dim or config.size("hidden_size") // num_heads)
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        intermediate_size=config.size("intermediate_size"),
        num_attention_heads=num_heads,
        num_key_value_heads=config.size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        max_position_embeddings=context_length(config, context),
        sliding_windows=(None,) * num_layers,
        attention_scales=(head_dim**-0.5,) * num_layers,
        rotary=read_rotary(config, head_dim, theta=config.number("rope_theta", 10_000.0)),
        activation=config.activation("hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
    )


def llama(config: Config) -> Layout:
    bias = config.flag("attention_bias", False)
    spec = llama_like(config, context=2048)
    return Layout(replace(spec, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False)), NAMES)


def mistral(config: Config) -> Layout:
    spec = llama_like(config, context=131072)
    return Layout(replace(spec, sliding_windows=windows_by_type(config, config.window(), first_sliding=0)), NAMES)


def windows_by_type(config: Config, window: int | None, *, first_sliding: int) -> tuple[int | None, ...]:
    """Each layer's window: as `layer_types` says, or else from layer `first_sliding` on."""
    layers = range(config.num_layers("num_hidden_layers"))
    types = config.get("layer_types", list, None)
    if types is None:
        return tuple(window if layer >= first_sliding else None for layer in layers)
    if len(types) != len(layers):
        config.reject("layer_types", f"the model has {len(layers)} layers")
    if any(kind not in ("full_attention", "sliding_attention") for kind in types):
        config.unsupported("layer_types")
    return tuple(window if kind == "sliding_attention" else None for kind in types)
