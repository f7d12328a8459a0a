"""Gemma 2: norms around each sublayer, a window in every other layer, and soft caps. Later Gemmas reuse its parts."""

from dataclasses import replace

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.rope import ROPE_KEYS, Rope
from nybble_model.architecture.spec import LayerSpec, ModelSpec, SublayerSpec

# What every Gemma reads, with the defaults that they share.
KEYS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "sliding_window": 4096,
    "layer_types": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}


def norm(config: Config, module: str, width: int | None = None) -> NormSpec:
    """An RMSNorm whose weight is stored less one."""
    return replace(llama.norm(config, module, width), offset=1.0)


def attention(config: Config, name: str, rope: Rope, layer_type: str) -> AttentionSpec:
    """Llama's, with its own scale of the scores and perhaps a window."""
    score_scale = config.number("query_pre_attn_scalar") ** -0.5
    return replace(
        llama.attention(config, name, rope), score_scale=score_scale, window=llama.window(config, layer_type)
    )


def layer(config: Config, name: str, own_attention: AttentionSpec) -> LayerSpec:
    """Attention and then an MLP, each between two norms."""
    first = SublayerSpec(
        own_attention,
        norm_before=norm(config, f"{name}.input_layernorm"),
        norm_after=norm(config, f"{name}.post_attention_layernorm"),
    )
    second = SublayerSpec(
        llama.mlp(config, name, activation_key="hidden_activation"),
        norm_before=norm(config, f"{name}.pre_feedforward_layernorm"),
        norm_after=norm(config, f"{name}.post_feedforward_layernorm"),
    )
    return LayerSpec(name, (first, second))


def model(config: Config, layers: list[LayerSpec], context_length: int) -> ModelSpec:
    """The layers, after an embedding that is multiplied by the root of its width."""
    spec = llama.model(config, layers, context_length)
    return replace(spec, embedding_scale=spec.hidden_size**0.5, final_norm=norm(config, "model.norm"))


def _build(config: Config) -> Layout:
    config.require("use_bidirectional_attention", False)
    rope = llama.rope(config)
    names = llama.layer_names(config)
    score_cap = config.optional_number("attn_logit_softcapping")
    layers = []
    for name, layer_type in zip(names, llama.periodic_layer_types(config, period=2), strict=True):
        layers.append(layer(config, name, replace(attention(config, name, rope, layer_type), score_cap=score_cap)))
    spec = model(config, layers, rope.context_length)
    logit_cap = config.optional_number("final_logit_softcapping")
    return Layout(replace(spec, logit_cap=logit_cap, overflows_float16=True), llama.NAMES)  # the 27B model does


GEMMA2 = Family(
    build=_build,
    reads={
        **KEYS,
        **ROPE_KEYS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "rope_theta": 10_000.0,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": None,
    },
)
