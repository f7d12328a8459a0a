"""Turns a GGUF model's metadata into the config.json of one of our families."""

from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.architectures import ARCHITECTURES, Architecture
from nybble_model.storage.gguf.completions import COMPLETIONS, Fields
from nybble_model.storage.gguf.container import DOWNLOAD_AGAIN
from nybble_model.storage.gguf.header import GgufModel
from nybble_model.storage.gguf.rope import rope_parameters


def architecture_in(model: GgufModel) -> Architecture:
    """The model's architecture. Raises NybbleError for a file that is no model of ours."""
    kind = model.metadata.get("general.type", str, "model")
    if kind != "model":
        raise NybbleError(f"{model.path} holds no model: its type is {kind[:80]!r}.", "Give the model's own GGUF file.")
    if model.architecture_name not in ARCHITECTURES:
        cause = f"{model.path} has the architecture {model.architecture_name[:80]!r}, which is not supported."
        raise NybbleError(cause, f"Use a GGUF file of one of: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[model.architecture_name]


def model_config(model: GgufModel) -> Fields:
    """The contents of a config.json for the model."""
    architecture = architecture_in(model)
    own = model.under(architecture.name)
    own.require("attention.causal", True)
    own.require("attention.max_alibi_bias", 0)
    own.require("attention.clamp_kqv", 0)
    model.metadata.require("prism.hadamard.version", None)  # its weights need their inputs rotated
    if "token_embd.weight" not in model.tensors:
        raise NybbleError(f"{model.path} lacks the tensor token_embd.weight.", DOWNLOAD_AGAIN)

    fields = {name: own.fields[key] for key, name in architecture.keys.items() if key in own.fields}
    # Draft heads are stored as further blocks.
    num_layers = own.num_layers("block_count") - own.get("nextn_predict_layers", int, 0)
    if not 0 < num_layers <= own.num_layers("block_count"):
        own.reject("nextn_predict_layers", "it must be less than block_count")
    head_dim = own.size("attention.key_length", own.size("embedding_length") // own.size("attention.head_count"))
    fields |= {
        "model_type": architecture.model_types[0],
        "dtype": _dtype(model),
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": num_layers,
        "max_position_embeddings": own.size("context_length"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": model.any_layer_has("attn_q.bias", "attn_qkv.bias"),
        "mlp_bias": model.any_layer_has("ffn_up.bias"),
        "rope_parameters": rope_parameters(model, own, head_dim),
        "sliding_window": fields.get("sliding_window") or None,
    }
    fields.setdefault("head_dim", head_dim)
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    if architecture.name in COMPLETIONS:
        COMPLETIONS[architecture.name](fields, model, own)
    return fields


def _dtype(model: GgufModel) -> str:
    """A quantized file does not say what it was made from. Most models are trained in bf16, and may overflow fp16."""
    types = {entry.type for entry in model.tensors.values()}
    if types <= {"F32", "F16"}:
        return "float16" if "F16" in types else "float32"
    return "bfloat16"
