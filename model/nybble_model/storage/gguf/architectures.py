"""GGUF's architectures: which of our families each one holds, and what it calls their settings and modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Metadata keys, after the architecture's name, that mean the same as a key of config.json.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
_EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_LOGIT_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SIGMOID_ROUTER_KEYS = _EXPERT_WIDTH | {
    "expert_count": "n_routed_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
}
_DELTA_NET_KEYS = _EXPERT_WIDTH | {
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_LFM2_KEYS = _EXPERT_WIDTH | {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "expert_count": "num_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
}
_LATENT_KEYS = _SIGMOID_ROUTER_KEYS | {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
}

# GGUF's name for each module, which keeps its `.weight` and `.bias`, or for a whole tensor. Those of a layer are given
# without the layer's own name, and follow `blk.N.` in the file.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
}
for _projection in ("gate", "up", "down"):
    for _experts in ("experts", "mlp.experts", "block_sparse_moe.experts", "feed_forward.experts"):
        _NAMES[f"{_experts}.{_projection}_proj"] = f"ffn_{_projection}_exps"
    for _shared in ("mlp.shared_expert", "mlp.shared_experts"):
        _NAMES[f"{_shared}.{_projection}_proj"] = f"ffn_{_projection}_shexp"

_POST_ATTENTION_NORM = {"post_attention_layernorm": "post_attention_norm"}
_NORMS_AROUND = _POST_ATTENTION_NORM | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4_NAMES = _NORMS_AROUND | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_NEOX_NAMES = {
    "gpt_neox.embed_in": "token_embd",
    "gpt_neox.final_layer_norm": "output_norm",
    "embed_out": "output",
    "attention.query_key_value": "attn_qkv",
    "attention.dense": "attn_output",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
}
_GPT2_NAMES = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_DELTA_NET_NAMES = _POST_ATTENTION_NORM | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_QWEN3_NEXT_NAMES = _DELTA_NET_NAMES | {"linear_attn.in_proj_b": "ssm_ba", "linear_attn.in_proj_a": "ssm_ba"}
_LFM2_NAMES = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
_LATENT_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",  # in older files. See expansions.py.
}


@dataclass(frozen=True, slots=True)
class Architecture:
    """One value of `general.architecture`."""

    name: str
    model_types: tuple[str, ...]  # the families that are written as it. The first is the usual one.
    own_keys: Mapping[str, str] = field(default_factory=dict)
    own_names: Mapping[str, str] = field(default_factory=dict)
    # llama.cpp rotates adjacent channels of these models, so the converter interleaves the halves of each head.
    interleaves_heads: bool = False
    # A delta net's value heads cycle through its key heads, where ours come a key head at a time.
    cycles_value_heads: bool = False

    @property
    def keys(self) -> dict[str, str]:
        """The key of config.json for each metadata key that has one."""
        return {**_KEYS, **self.own_keys}

    def tensor_name(self, name: str) -> str | None:
        """GGUF's name for one of transformers', both without their layer. None if it has none."""
        module, _, kind = name.rpartition(".")
        for names in (self.own_names, _NAMES):
            if name in names:
                return names[name]
            if module in names and kind in ("weight", "bias"):
                return f"{names[module]}.{kind}"
        return None


_ARCHITECTURES = (
    Architecture("llama", ("llama", "mistral", "mixtral"), interleaves_heads=True),
    Architecture("mistral3", ("ministral3",), interleaves_heads=True),
    Architecture("smollm3", ("smollm3",), interleaves_heads=True),
    Architecture("granite", ("granite",), _GRANITE_KEYS, interleaves_heads=True),
    Architecture("granitemoe", ("granitemoe",), _GRANITE_KEYS, interleaves_heads=True),
    Architecture("qwen2", ("qwen2",)),
    Architecture("qwen3", ("qwen3",)),
    Architecture("qwen3moe", ("qwen3_moe",), _EXPERT_WIDTH),
    Architecture(
        "gemma2",
        ("gemma2",),
        _WINDOW | _LOGIT_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        _NORMS_AROUND,
    ),
    Architecture("gemma3", ("gemma3_text",), _WINDOW | _LOGIT_CAP, _NORMS_AROUND),
    Architecture(
        "gemma4",
        ("gemma4_text", "gemma4_unified_text"),
        {
            **_WINDOW,
            **_LOGIT_CAP,
            **_EXPERT_WIDTH,
            "attention.key_length": "global_head_dim",
            "attention.key_length_swa": "head_dim",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_count": "num_experts",
            "expert_used_count": "top_k_experts",
        },
        _GEMMA4_NAMES,
    ),
    Architecture("phi3", ("phi3",), _WINDOW),
    Architecture("olmo2", ("olmo2", "olmo3"), _WINDOW, _NORMS_AROUND),
    Architecture("olmoe", ("olmoe",)),
    Architecture(
        "glm4",
        ("glm4",),
        {},
        {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"},
    ),
    Architecture("glm4moe", ("glm4_moe",), _SIGMOID_ROUTER_KEYS, _POST_ATTENTION_NORM),
    Architecture("gpt-oss", ("gpt_oss",), _WINDOW, _POST_ATTENTION_NORM),
    Architecture(
        "gptneox",
        ("gpt_neox",),
        {"attention.layer_norm_epsilon": "layer_norm_eps", "use_parallel_residual": "use_parallel_residual"},
        _NEOX_NAMES,
    ),
    Architecture(
        "gpt2",
        ("gpt2",),
        {"attention.layer_norm_epsilon": "layer_norm_epsilon", "feed_forward_length": "n_inner"},
        _GPT2_NAMES,
    ),
    Architecture("qwen35", ("qwen3_5_text",), _DELTA_NET_KEYS, _DELTA_NET_NAMES, cycles_value_heads=True),
    Architecture("qwen35moe", ("qwen3_5_moe_text",), _DELTA_NET_KEYS, _DELTA_NET_NAMES, cycles_value_heads=True),
    Architecture("qwen3next", ("qwen3_next",), _DELTA_NET_KEYS, _QWEN3_NEXT_NAMES),
    Architecture("lfm2", ("lfm2",), _LFM2_KEYS | _WINDOW, _LFM2_NAMES),
    Architecture("lfm2moe", ("lfm2_moe",), _LFM2_KEYS, _LFM2_NAMES),
    Architecture("deepseek2", ("deepseek_v3", "glm4_moe_lite"), _LATENT_KEYS, _LATENT_NAMES),
)
ARCHITECTURES = {architecture.name: architecture for architecture in _ARCHITECTURES}


def architecture_of(model_type: str) -> Architecture | None:
    """The architecture that holds a family, if GGUF has one."""
    return next((each for each in _ARCHITECTURES if model_type in each.model_types), None)
