"""The table of families: a row for each model type, with the config of a tiny model that uses all it has.

Every row's logits are checked. The slower checks run on `REPRESENTATIVES`, a few rows that between them have every
kind of sublayer and every option of one. So a family made of known parts adds about a second to the tests.
"""

import copy
import dataclasses

import transformers

from nybble_model.architecture.families import read_layout

VOCAB = 400

# Widths that are no multiple of any group size, and weights large enough for attention to matter.
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.15}
_NEOX = {
    "hidden_size": 80,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "max_position_embeddings": 256,
}
_LLAMA = _NEOX | {"num_attention_heads": 4, "num_key_value_heads": 2}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_EXPERTS = _LLAMA | {"intermediate_size": 72, "num_local_experts": 6, "num_experts_per_tok": 2}
_GLM_ROUTER = {
    "moe_intermediate_size": 56,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.4,
}
_GEMMA = {"head_dim": 32, "sliding_window": 19}
_GEMMA4 = {
    **_LLAMA,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 19,
    "final_logit_softcapping": 2.5,
}
_GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "intermediate_size": 72,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB,
}
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 16}
_LONGROPE = {
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 256,
    "partial_rotary_factor": 0.4,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4},
}
_DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_FEW_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 56}
_QWEN_EXPERTS = _FEW_EXPERTS | {"shared_expert_intermediate_size": 40}
_SHORT_CONV = {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-3}
_LATENT = {
    **_EXPERTS,
    **_GLM_ROUTER,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_DEEPSEEK_YARN = _YARN | {"mscale": 0.8, "mscale_all_dim": 1.3}

ROWS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 21},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "gemma3_text": _LLAMA | _GEMMA | {"sliding_window_pattern": 2},
    "gemma2": _LLAMA | _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.5},
    "gemma4_text": _GEMMA4 | _GEMMA4_SMALL,
    "gemma4_unified_text": _GEMMA4,
    "phi3": _LLAMA | _LONGROPE | {"sliding_window": 21},
    "olmo2": _LLAMA,
    "olmo3": _LLAMA | {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 19},
    "glm4": _LLAMA | {"head_dim": 24},
    "ministral3": _LLAMA | {"head_dim": 24, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4}},
    "granite": _LLAMA | _MULTIPLIERS,
    "gpt_neox": _NEOX,
    "gpt2": {"n_embd": 80, "n_head": 5, "n_layer": 2, "n_positions": 256},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "moe_intermediate_size": 56, "mlp_only_layers": [0]},
    "mixtral": _EXPERTS | {"sliding_window": 21},
    "granitemoe": _EXPERTS | _MULTIPLIERS | {"num_experts_per_tok": 3},
    "olmoe": _EXPERTS | {"clip_qkv": 1.2},
    "glm4_moe": _EXPERTS | _GLM_ROUTER | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": _EXPERTS | {"head_dim": 24, "sliding_window": 19, "swiglu_limit": 1.5, "rope_parameters": _YARN},
    "qwen3_5_text": _LLAMA | _DELTA_NET,
    "qwen3_5_moe_text": _LLAMA | _DELTA_NET | _QWEN_EXPERTS | {"linear_conv_kernel_dim": 3},
    "qwen3_next": _LLAMA | _DELTA_NET | _QWEN_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "lfm2": _LLAMA | _SHORT_CONV | {"block_multiple_of": 24, "block_ffn_dim_multiplier": 1.25},
    "lfm2_moe": _LLAMA | _SHORT_CONV | _FEW_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.4},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1, "attention_bias": True, "rope_parameters": _DEEPSEEK_YARN},
    "glm4_moe_lite": _LATENT,
}


def tiny_config(family, **settings):
    return transformers.AutoConfig.for_model(
        family, **copy.deepcopy(_COMMON | ROWS[family] | settings)
    )  # it edits them


def layout_of(family):
    return read_layout(tiny_config(family).to_dict())


# Options that splitting, calibration and export never see, and that so earn a row no slower checks.
_CHECKED_BY_LOGITS = ("query_scaling", "overflows_float16")


def traits(spec):
    """The kinds of spec inside a spec, and for each of their optional fields and flags, whether it is in use."""
    if isinstance(spec, tuple):
        return set().union(*map(traits, spec))
    if not dataclasses.is_dataclass(spec):
        return set()
    found = {(type(spec).__name__,)}
    for field in dataclasses.fields(spec):
        if field.name in _CHECKED_BY_LOGITS:
            continue
        value = getattr(spec, field.name)
        if field.default is not dataclasses.MISSING:
            found.add((type(spec).__name__, field.name, value != field.default))
        elif value is None or isinstance(value, bool):
            found.add((type(spec).__name__, field.name, bool(value)))
        found |= traits(value)
    return found


def _choose_representatives():
    """A greedy cover of all the rows' traits."""
    uncovered = {family: traits(layout_of(family)) for family in ROWS}
    chosen = []
    while any(uncovered.values()):
        best = max(uncovered, key=lambda family: len(uncovered[family]))
        chosen.append(best)
        covered = uncovered[best]
        uncovered = {family: own - covered for family, own in uncovered.items()}
    return chosen


REPRESENTATIVES = _choose_representatives()
