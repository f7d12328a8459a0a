"""Qwen2, which is Llama with biases on q, k and v, and Qwen3, which norms q and k instead."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout

_KEYS = llama.KEYS | {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


def _with_biases(config: Config, attention: AttentionSpec) -> AttentionSpec:
    return llama.with_qkv_biases(attention)


def _build(adapt: Callable[[Config, AttentionSpec], AttentionSpec], config: Config) -> Layout:
    rope = llama.rope(config)
    names = llama.layer_names(config)
    num_full = config.get("max_window_layers", int, 0)
    usual_types = ["full_attention" if index < num_full else "sliding_attention" for index in range(len(names))]
    layers = []
    for name, layer_type in zip(names, llama.layer_types(config, usual_types), strict=True):
        attention = adapt(config, llama.attention(config, name, rope))
        if config.flag("use_sliding_window"):
            attention = replace(attention, window=llama.window(config, layer_type))
        layers.append(llama.layer(config, name, attention))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


QWEN2 = Family(build=partial(_build, _with_biases), reads=_KEYS)
QWEN3 = Family(build=partial(_build, llama.with_head_norms), reads=_KEYS | {"head_dim": 128, "attention_bias": False})
