"""Ministral 3: Mistral with YaRN, and with queries that grow with their position."""

import math
from dataclasses import replace

from nybble_model.architecture.attention import QueryScaling
from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.rope import Rope

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _query_scaling(rope: Rope) -> QueryScaling | None:
    beta = rope.parameters.get("llama_4_scaling_beta", float, None)
    if beta is None or not 0 <= beta < math.inf:
        rope.parameters.reject("llama_4_scaling_beta", "it must be a number, and not negative")
    return QueryScaling(beta=beta, period=rope.original_context) if beta else None


def _build(config: Config) -> Layout:
    config = Config({"rope_parameters": _USUAL_ROPE, **config.fields})
    rope = llama.rope(config)
    window = llama.window(config, "sliding_attention")
    query_scaling = _query_scaling(rope)
    layers = []
    for name in llama.layer_names(config):
        attention = replace(llama.attention(config, name, rope), window=window, query_scaling=query_scaling)
        layers.append(llama.layer(config, name, attention))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


MINISTRAL3 = Family(
    build=_build,
    reads={
        **llama.KEYS,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
    },
    requires={"layer_types": None},
)
