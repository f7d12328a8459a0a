"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import fused
from nybble_model.architecture.experts import ClampedSwigluSpec, ExpertsSpec
from nybble_model.architecture.families import llama, moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _experts(config: Config, layer: str) -> ExpertsSpec:
    name = f"{layer}.mlp.experts"
    router = moe.router(config, f"{layer}.mlp.router", normalize=True)
    router = replace(router, linear=replace(router.linear, bias=True))
    experts = moe.experts(config, name, router, storages=(fused(name, interleaved=True, transposed=True),))
    activation = ClampedSwigluSpec(alpha=config.number("swiglu_alpha"), limit=config.number("swiglu_limit"))
    return replace(experts, activation=activation, bias=True)


def _build(config: Config) -> Layout:
    config = Config({"rope_parameters": _USUAL_ROPE, **config.fields})
    rope = llama.rope(config)
    layers = []
    for name, layer_type in zip(llama.layer_names(config), llama.periodic_layer_types(config, period=2), strict=True):
        attention = llama.attention(config, name, rope)
        attention = replace(attention, window=llama.window(config, layer_type), sinks=f"{attention.name}.sinks")
        layers.append(moe.layer(config, name, attention, _experts(config, name)))
    return Layout(replace(llama.model(config, layers, rope.context_length), overflows_float16=True), llama.NAMES)


GPT_OSS = Family(
    build=_build,
    reads={
        **moe.KEYS,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 150_000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    harmless=moe.HARMLESS,
)
