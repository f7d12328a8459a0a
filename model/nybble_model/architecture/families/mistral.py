"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    names = llama.layer_names(config)
    types = llama.layer_types(config, default=["sliding_attention"] * len(names))
    layers = []
    for name, layer_type in zip(names, types, strict=True):
        attention = replace(llama.attention(config, name, rope), window=llama.window(config, layer_type))
        layers.append(llama.layer(config, name, attention))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


MISTRAL = Family(
    build=_build,
    reads=llama.KEYS | {"max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": None},
)
