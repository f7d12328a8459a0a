"""Qwen3-MoE: Qwen3 with experts in all of its layers, or in some."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import fused
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.architecture.families import llama, moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def has_experts(config: Config, index: int) -> bool:
    """Whether that layer has experts in place of an MLP."""
    dense_layers: list[object] = config.get("mlp_only_layers", list, [])
    if not all(type(layer) is int for layer in dense_layers):
        config.reject("mlp_only_layers", "it must be a list of layers' indices")
    return index not in dense_layers and (index + 1) % config.size("decoder_sparse_step") == 0


def _experts(config: Config, layer: str) -> ExpertsSpec:
    router = moe.router(config, f"{layer}.mlp.gate", normalize=config.flag("norm_topk_prob"))
    experts = moe.experts(config, f"{layer}.mlp.experts", router, size_key="moe_intermediate_size")
    in_vision_models = fused(experts.name, transposed=True)
    return replace(experts, storages=(*experts.storages, in_vision_models))


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    layers = []
    for index, name in enumerate(llama.layer_names(config)):
        attention = llama.with_head_norms(config, llama.attention(config, name, rope))
        if config.flag("use_sliding_window"):
            attention = replace(attention, window=llama.window(config, "sliding_attention"))
        if has_experts(config, index):
            layers.append(moe.layer(config, name, attention, _experts(config, name)))
        else:
            layers.append(llama.layer(config, name, attention))
    return Layout(llama.model(config, layers, rope.context_length), llama.NAMES)


_KEYS = moe.KEYS | {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "moe_intermediate_size": None,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}

QWEN3_MOE = Family(build=_build, reads=_KEYS, harmless=moe.HARMLESS)
