"""The model families, a file each. docs/add-a-family.md shows how to write one.

Defaults are those of transformers' config classes. We do not load those classes, because they import
torch and most of transformers, which takes longer than loading a small model.
"""

from collections.abc import Mapping
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import (
    gemma3,
    gpt2,
    gpt_neox,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    qwen,
    qwen_moe,
)
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "granite": granite.GRANITE,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt2": gpt2.GPT2,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "mixtral": mixtral.MIXTRAL,
    "granitemoe": granite_moe.GRANITE_MOE,
}


def read_layout(fields: Mapping[str, Any]) -> Layout:
    """The layout of the model that the contents of a config.json describe."""
    config = Config(fields)
    model_type = config.get("model_type", str, None)
    if model_type not in FAMILIES:
        _refuse_wrapper(config)
        raise NybbleError(
            f"The model's type, {model_type!r}, is not supported.", f"Use a model of type {', '.join(FAMILIES)}."
        )
    for name in config.get("architectures", list, []):
        if not str(name).endswith(("ForCausalLM", "LMHeadModel")):
            raise NybbleError(f"The model is a {name}, which does not generate text.", "Use a causal language model.")
    if "AutoModelForCausalLM" in config.get("auto_map", dict, {}):
        raise NybbleError(
            "config.json has an auto_map to the model's own code, which nybble never runs.",
            f"Remove auto_map if the model is a plain {model_type}.",
        )
    return FAMILIES[model_type].layout(config)


def _refuse_wrapper(config: Config) -> None:
    """Explain the refusal of a model whose language model we would read, if it stood alone."""
    inner_type = config.child("text_config").get("model_type", str, None)
    if inner_type is None and config.fields.get("model_type") == "gemma3":
        inner_type = "gemma3_text"
    if inner_type not in FAMILIES:
        return
    name = (config.strings("architectures") or [config.fields["model_type"]])[0]
    kind = "vision" if "vision_config" in config.fields or inner_type == "gemma3_text" else "multimodal"
    raise NybbleError(
        f"The model is a {name}: a {kind} wrapper, which is not supported, around a language model of type "
        f"{inner_type}, which is.",
        "Use a text-only model, or save the language model on its own with transformers.",
    )
