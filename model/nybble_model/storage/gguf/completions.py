"""What each architecture's config needs beyond its metadata: what llama.cpp builds in, or infers from the tensors.

Each function changes `fields`, the config so far. `own` is the metadata under the architecture's name.
"""

from collections.abc import Callable
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.header import GgufModel
from nybble_model.storage.gguf.rope import USUAL_THETA

Fields = dict[str, Any]

_SIGMOID = 2  # as `expert_gating_func`
_ROUTER_DEFAULTS = {
    "norm_topk_prob": False,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
# Gemma's 27B models scale their scores by the hidden size over the heads. llama.cpp knows them by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def _by_layer(own: Config, key: str, num_layers: int) -> list[Any]:
    """A setting that has one value, or one for each layer."""
    value = own.fields.get(key)
    values = value[:num_layers] if isinstance(value, list) else [value] * num_layers
    if len(values) != num_layers or not all(isinstance(each, int) for each in values):
        own.reject(key, f"it must be a whole number, or one for each of the {num_layers} layers")
    return values


def _layer_types(fields: Fields, own: Config, period: int) -> list[str]:
    """Unless the file lists the layers with a window, or gives another period, only every `period`-th has none."""
    key = "attention.sliding_window_pattern"
    num_layers = fields["num_hidden_layers"]
    if isinstance(own.fields.get(key), list):
        has_window = _by_layer(own, key, num_layers)
    else:
        has_window = [number % own.size(key, period) for number in range(1, num_layers + 1)]
    return ["sliding_attention" if each and fields["sliding_window"] else "full_attention" for each in has_window]


def _split_ropes(fields: Fields, own: Config, usual_theta: float) -> None:
    """Layers with a window have a base of their own, and no scaling."""
    sliding = {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", usual_theta)}
    fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": sliding}


def _state_rotated_share(fields: Fields, model: GgufModel, own: Config) -> None:
    """These families would otherwise take a default of their own."""
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)


def _llama(fields: Fields, model: GgufModel, own: Config) -> None:
    if fields.get("num_local_experts"):
        fields["model_type"] = "mixtral"


def _mistral3(fields: Fields, model: GgufModel, own: Config) -> None:
    fields["rope_parameters"]["llama_4_scaling_beta"] = own.get("attention.temperature_scale", float, 0.0)


def _smollm3(fields: Fields, model: GgufModel, own: Config) -> None:
    if "attention.rope_pattern" in own.fields:
        fields["no_rope_layers"] = list(map(int, _by_layer(own, "attention.rope_pattern", fields["num_hidden_layers"])))


def _granite(fields: Fields, model: GgufModel, own: Config) -> None:
    own.require("rope.scaling.finetuned", True)  # llama.cpp turns RoPE off with it
    fields.setdefault("attention_multiplier", Config(fields, own.source).size("head_dim") ** -0.5)
    if fields.get("num_local_experts"):
        fields["model_type"] = "granitemoe"


def _qwen3_moe(fields: Fields, model: GgufModel, own: Config) -> None:
    layers = range(fields["num_hidden_layers"])
    fields["mlp_only_layers"] = [index for index in layers if f"blk.{index}.ffn_down.weight" in model.tensors]
    fields["norm_topk_prob"] = True


def _gemma(fields: Fields, model: GgufModel, own: Config, period: int) -> None:
    is_27b = fields["num_hidden_layers"] == _GEMMA_27B_LAYERS[model.architecture_name]
    width = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    fields["query_pre_attn_scalar"] = width
    fields["layer_types"] = _layer_types(fields, own, period)


def _gemma2(fields: Fields, model: GgufModel, own: Config) -> None:
    fields["sliding_window"] = fields["sliding_window"] or 4096
    _gemma(fields, model, own, period=2)


def _gemma3(fields: Fields, model: GgufModel, own: Config) -> None:
    _gemma(fields, model, own, period=6)
    _split_ropes(fields, own, USUAL_THETA)


def _gemma4(fields: Fields, model: GgufModel, own: Config) -> None:
    num_layers = fields["num_hidden_layers"]
    types = _layer_types(fields, own, period=6)
    widths = _by_layer(own, "feed_forward_length", num_layers)
    kv_heads = _by_layer(own, "attention.head_count_kv", num_layers)
    head_dims = {"full_attention": "attention.key_length", "sliding_attention": "attention.key_length_swa"}
    by_layer = {}
    for index, layer_type in enumerate(types):
        by_layer[str(index)] = {"head_dim": own.size(head_dims[layer_type]), "num_key_value_heads": kv_heads[index]}
    first_full = types.index("full_attention") if "full_attention" in types else 0
    fields |= {
        "layer_types": types,
        "per_layer_config": by_layer,
        "num_key_value_heads": kv_heads[0],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{name}.weight" in model.tensors for name in ("v", "qkv")),
        "enable_moe_block": bool(fields.get("num_experts")),
        "vocab_size_per_layer_input": fields["vocab_size"],
    }
    fields.setdefault("hidden_size_per_layer_input", 0)
    own.require("rope.dimension_count_swa", own.size("attention.key_length_swa"))
    _split_ropes(fields, own, USUAL_THETA)


def _phi3(fields: Fields, model: GgufModel, own: Config) -> None:
    original = own.size("rope.scaling.original_context_length", fields["max_position_embeddings"])
    fields["original_max_position_embeddings"] = original


def _olmo2(fields: Fields, model: GgufModel, own: Config) -> None:
    if fields["sliding_window"]:
        fields |= {"model_type": "olmo3", "layer_types": _layer_types(fields, own, period=4)}
        _split_ropes(fields, own, fields["rope_parameters"]["rope_theta"])


def _glm4(fields: Fields, model: GgufModel, own: Config) -> None:
    own.require("rope.dimension_sections", None)  # the converter then reorders the heads' channels
    _state_rotated_share(fields, model, own)


def _sigmoid_router(fields: Fields, own: Config) -> None:
    own.require("expert_gating_func", _SIGMOID)
    for key, default in _ROUTER_DEFAULTS.items():
        fields.setdefault(key, default)
    fields["num_nextn_predict_layers"] = own.get("nextn_predict_layers", int, 0)


def _glm4_moe(fields: Fields, model: GgufModel, own: Config) -> None:
    _sigmoid_router(fields, own)
    _state_rotated_share(fields, model, own)
    fields["use_qk_norm"] = model.any_layer_has("attn_q_norm.weight")


def _gpt_oss(fields: Fields, model: GgufModel, own: Config) -> None:
    fields["intermediate_size"] = own.size("expert_feed_forward_length")
    fields["layer_types"] = _layer_types(fields, own, period=2)
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"].setdefault("truncate", False)  # older files leave it out


def _gpt2(fields: Fields, model: GgufModel, own: Config) -> None:
    del fields["rope_parameters"]


def _qwen35(fields: Fields, model: GgufModel, own: Config) -> None:
    _state_rotated_share(fields, model, own)
    fields["linear_value_head_dim"] = own.size("ssm.inner_size") // own.size("ssm.time_step_rank")
    if "attention.recurrent_layers" in own.fields:
        is_recurrent = _by_layer(own, "attention.recurrent_layers", fields["num_hidden_layers"])
        fields["layer_types"] = ["linear_attention" if each else "full_attention" for each in is_recurrent]


def _qwen3_next(fields: Fields, model: GgufModel, own: Config) -> None:
    """Newer files cut in_proj_qkvz in two, which may differ in type. That is Qwen3.5's form of the same arithmetic."""
    _qwen35(fields, model, own)
    if not model.any_layer_has("ssm_in.weight"):
        fields["model_type"] = "qwen3_5_moe_text"


def _lfm2(fields: Fields, model: GgufModel, own: Config) -> None:
    kv_heads = _by_layer(own, "attention.head_count_kv", fields["num_hidden_layers"])
    fields["layer_types"] = ["full_attention" if count else "conv" for count in kv_heads]
    fields["num_key_value_heads"] = max(kv_heads)
    fields["block_auto_adjust_ff_dim"] = False


def _lfm2_moe(fields: Fields, model: GgufModel, own: Config) -> None:
    _lfm2(fields, model, own)
    own.require("expert_gating_func", _SIGMOID)
    fields.setdefault("num_dense_layers", 0)
    fields["use_expert_bias"] = model.any_layer_has("exp_probs_b.bias")


def _deepseek(fields: Fields, model: GgufModel, own: Config) -> None:
    """The lengths of keys and values are the latent's in newer files, which give a head's under other keys."""
    _sigmoid_router(fields, own)
    own.require("attention.temperature_scale", 0)
    if model.any_layer_has("ffn_gate_inp.weight") and not model.any_layer_has("exp_probs_b.bias"):
        cause = f"{model.path} has the softmax router of DeepSeek V2, which nybble does not implement."
        raise NybbleError(cause, "Use a model like DeepSeek V3.")
    rope_dim = own.size("rope.dimension_count")
    ending = "_mla" if "attention.key_length_mla" in own.fields else ""
    fields |= {
        "head_dim": rope_dim,
        "qk_nope_head_dim": own.size(f"attention.key_length{ending}") - rope_dim,
        "v_head_dim": own.size(f"attention.value_length{ending}"),
        "q_lora_rank": fields.get("q_lora_rank") or None,
        "num_key_value_heads": fields["num_attention_heads"],
        "attention_bias": model.any_layer_has("attn_output.bias"),
    }
    rope = fields["rope_parameters"]
    rope.pop("partial_rotary_factor", None)
    if "mscale_all_dim" in rope:  # the file has a tenth of it, and llama.cpp takes mscale to be the same
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)


COMPLETIONS: dict[str, Callable[[Fields, GgufModel, Config], None]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "olmo2": _olmo2,
    "glm4": _glm4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gptneox": _state_rotated_share,
    "gpt2": _gpt2,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3next": _qwen3_next,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "deepseek2": _deepseek,
}
