"""LFM2 and LFM2-MoE: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import per_expert
from nybble_model.architecture.families import llama, moe
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.mlp import MlpSpec
from nybble_model.architecture.rope import Rope
from nybble_model.architecture.short_conv import ShortConvSpec
from nybble_model.architecture.sites import Linear
from nybble_model.architecture.spec import LayerSpec, MixerSpec, SublayerSpec


def _attention(config: Config, layer: str, rope: Rope) -> AttentionSpec:
    own = llama.attention(config, layer, rope)
    return replace(
        own,
        output=Linear(f"{own.name}.out_proj"),
        query_norm=llama.norm(config, f"{own.name}.q_layernorm", own.heads.head_dim),
        key_norm=llama.norm(config, f"{own.name}.k_layernorm", own.heads.head_dim),
    )


def _short_conv(config: Config, layer: str) -> ShortConvSpec:
    return ShortConvSpec(
        hidden_size=config.size("hidden_size"),
        kernel_size=config.size("conv_L_cache"),
        input=Linear(f"{layer}.conv.in_proj"),
        conv_module=f"{layer}.conv.conv",
        output=Linear(f"{layer}.conv.out_proj"),
    )


def _mlp(config: Config, name: str, intermediate_size: int) -> MlpSpec:
    return MlpSpec(
        hidden_size=config.size("hidden_size"),
        intermediate_size=intermediate_size,
        activation="silu",
        gate=Linear(f"{name}.w1"),
        up=Linear(f"{name}.w3"),
        down=Linear(f"{name}.w2"),
    )


def _adjusted_mlp(config: Config, name: str, index: int) -> MixerSpec:
    """Dense LFM2 may state the size of an MLP without a gate, of which a gated one takes two thirds."""
    size = config.size("intermediate_size" if config.fields.get("block_ff_dim") is None else "block_ff_dim")
    if config.flag("block_auto_adjust_ff_dim"):
        size = 2 * size // 3
        multiplier = config.optional_number("block_ffn_dim_multiplier")
        if multiplier is not None:
            size = int(min(multiplier * size, 2**31))
            if not 0 < size < 2**31:
                config.reject("block_ffn_dim_multiplier", f"that gives an MLP of {size} channels")
            size += -size % config.size("block_multiple_of")
    return _mlp(config, name, size)


def _mlp_or_experts(config: Config, name: str, index: int) -> MixerSpec:
    if index < config.get("num_dense_layers", int, 0):
        return _mlp(config, name, config.size("intermediate_size"))
    # transformers adds 1e-6 to the sum of the chosen scores. Beside a sum of sigmoids, that is rounding.
    router = replace(
        moe.router(config, f"{name}.gate", normalize=config.flag("norm_topk_prob")),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor"),
        selection_bias=f"{name}.expert_bias" if config.flag("use_expert_bias") else None,
    )
    published = per_expert(f"{name}.experts", gate="w1", up="w3", down="w2")
    return moe.experts(config, f"{name}.experts", router, size_key="moe_intermediate_size", storages=(published,))


def _layer_types(config: Config) -> list[str]:
    indices = range(config.num_layers("num_hidden_layers"))
    attending: list[object] = config.get("full_attn_idxs", list, list(indices))
    return llama.hybrid_layer_types(config, ["full_attention" if i in attending else "conv" for i in indices], "conv")


def _build(feed_forward: Callable[[Config, str, int], MixerSpec], stated: Config) -> Layout:
    in_llamas_terms = {
        "rms_norm_eps": stated.number("norm_eps"),
        "hidden_act": "silu",
        "tie_word_embeddings": stated.flag("tie_embedding", stated.flag("tie_word_embeddings")),
    }
    config = Config({**stated.fields, **in_llamas_terms})
    rope = llama.rope(config)
    types = _layer_types(config)
    layers = []
    for index, name in enumerate(llama.layer_names(config)):
        mixer = _short_conv(config, name) if types[index] == "conv" else _attention(config, name, rope)
        sublayers = (
            SublayerSpec(mixer, llama.norm(config, f"{name}.operator_norm")),
            SublayerSpec(feed_forward(config, f"{name}.feed_forward", index), llama.norm(config, f"{name}.ffn_norm")),
        )
        layers.append(LayerSpec(name, sublayers))
    spec = llama.model(config, layers, rope.context_length)
    final_norm = llama.norm(config, "model.embedding_norm")  # despite its name
    return Layout(replace(spec, final_norm=final_norm), llama.NAMES)


_KEYS = {key: default for key, default in llama.KEYS.items() if key not in ("rms_norm_eps", "hidden_act")} | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "tie_embedding": None,
    "conv_L_cache": 3,
    "layer_types": None,
}
_DENSE_KEYS = {
    "full_attn_idxs": None,
    "block_ff_dim": None,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_MOE_KEYS = {
    "num_dense_layers": 2,
    "num_experts": None,
    "num_experts_per_tok": None,
    "moe_intermediate_size": None,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_expert_bias": True,
}
_REQUIRED = {"conv_bias": False}

LFM2 = Family(build=partial(_build, _adjusted_mlp), reads=_KEYS | _DENSE_KEYS, requires=_REQUIRED)
LFM2_MOE = Family(
    build=partial(_build, _mlp_or_experts), reads=_KEYS | _MOE_KEYS, harmless=moe.HARMLESS, requires=_REQUIRED
)
