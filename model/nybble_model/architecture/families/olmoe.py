"""OLMoE: experts, and norms across all heads of the queries and of the keys."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama, moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    layers = []
    for name in llama.layer_names(config):
        attention = llama.with_wide_norms(config, llama.attention(config, name, rope))
        attention = replace(attention, clip=config.optional_number("clip_qkv"))
        router = moe.router(config, f"{name}.mlp.gate", normalize=config.flag("norm_topk_prob"))
        layers.append(moe.layer(config, name, attention, moe.experts(config, f"{name}.mlp.experts", router)))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


OLMOE = Family(
    build=_build,
    reads={
        **moe.KEYS,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "clip_qkv": None,
        "norm_topk_prob": False,
    },
    harmless=moe.HARMLESS,
    requires={"sliding_window": None},  # in transformers, only some attention kernels would obey it
)
