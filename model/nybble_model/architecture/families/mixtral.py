"""Mixtral: Mistral with experts."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import fused, per_expert
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.architecture.families import llama, moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def _experts(config: Config, layer: str) -> ExpertsSpec:
    """In memory, transformers calls the block `mlp`."""
    block = f"{layer}.block_sparse_moe"
    router = replace(moe.router(config, f"{block}.gate", normalize=True), other_modules=(f"{layer}.mlp.gate",))
    published = per_expert(f"{block}.experts", gate="w1", up="w3", down="w2")
    storages = (published, fused(f"{layer}.mlp.experts"), per_expert(f"{layer}.mlp.experts"))
    return moe.experts(config, f"{block}.experts", router, storages=storages)


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    layers = []
    for name in llama.layer_names(config):
        attention = replace(llama.attention(config, name, rope), window=llama.window(config, "sliding_attention"))
        layers.append(moe.layer(config, name, attention, _experts(config, name)))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

MIXTRAL = Family(build=_build, reads=moe.KEYS | _DEFAULTS, harmless=(*moe.HARMLESS, "router_jitter_noise"))
