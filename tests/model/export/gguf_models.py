"""Tiny models that GGUF can hold, and the contents of a file as the `gguf` package reads them."""

import gguf

from tests.models import save_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}

# What each family's row in the table of families needs changed, and some more options to exercise.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 128, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}},
    "mixtral": {"sliding_window": None},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 32},
    "qwen3_5_text": _DELTA_NET | {"linear_num_value_heads": 6, "rope_parameters": YARN},
    "qwen3_5_moe_text": _DELTA_NET
    | {"linear_num_value_heads": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "granite": {"logits_scaling": 2.0},
    "granitemoe": {},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "phi3": {"sliding_window": None, "partial_rotary_factor": 0.5, "rope_parameters": LONGROPE},
    "olmo2": {},
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
}


def save_family(folder, family, **settings):
    return save_model(folder, family, **SIZES | FAMILIES[family] | settings)


def metadata_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
