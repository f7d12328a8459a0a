"""The model families, a file each. docs/add-a-family.md shows how to write one.

Defaults are those of transformers' config classes. We do not load those classes, because they import
torch and most of transformers, which takes longer than loading a small model.
"""

from collections.abc import Mapping
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.architecture.embedder import is_base_class
from nybble_model.architecture.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite_moe,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    olmoe,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.unsupported import missing_part
from nybble_model.architecture.wrappers import WRAPPERS, find_wrapper
from nybble_model.errors import NybbleError

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral3": ministral3.MINISTRAL3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma2": gemma2.GEMMA2,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED_TEXT,
    "phi3": phi3.PHI3,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "smollm3": smollm3.SMOLLM3,
    "glm4": glm4.GLM4,
    "granite": granite.GRANITE,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt2": gpt2.GPT2,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "mixtral": mixtral.MIXTRAL,
    "granitemoe": granite_moe.GRANITE_MOE,
    "olmoe": olmoe.OLMOE,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "glm4_moe_lite": deepseek_v3.GLM4_MOE_LITE,
}

# Types that published files have and transformers lacks, each with the type whose model it is.
ALIASES = {"kimi_k2": "deepseek_v3"}


def plain_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a config.json as they are for the text model alone, in transformers' own class."""
    wrapper = find_wrapper(fields)
    plain = dict(fields) if wrapper is None else wrapper.decoder_config(Config(fields))
    config = Config(plain)
    if config.get("model_type", str, "") in ALIASES:
        plain["model_type"] = ALIASES[plain["model_type"]]
    family = FAMILIES.get(config.get("model_type", str, ""))
    own_class = config.child("auto_map").get("AutoModelForCausalLM", str, "")
    if family is not None and own_class.rpartition("--")[2] == family.own_class:  # a repository's name may come first
        del plain["auto_map"]
    return plain


def read_layout(fields: Mapping[str, Any]) -> Layout:
    """The layout of the model that the contents of a config.json describe."""
    config = Config(plain_config(fields))
    model_type = config.get("model_type", str, None)
    if model_type not in FAMILIES:
        remedy = f"Use a model of type {', '.join([*FAMILIES, *WRAPPERS, *ALIASES])}."
        inner_type = config.child("text_config").get("model_type", str, None)
        if inner_type in FAMILIES:
            remedy = f"Its language model is a {inner_type}, which is: save that on its own with transformers."
        part = missing_part(model_type or "")
        reason = "" if part is None else f": it has {part}, which nybble does not implement"
        raise NybbleError(f"The model's type, {model_type!r}, is not supported{reason}.", remedy)
    for name in config.get("architectures", list, []):
        if not str(name).endswith(("ForCausalLM", "LMHeadModel")) and not is_base_class(str(name), model_type):
            cause = f"The model is a {name}, which does not generate text, and is no plain decoder either."
            raise NybbleError(cause, "Use a causal language model, or for embeddings one without a head.")
    if "AutoModelForCausalLM" in config.get("auto_map", dict, {}):
        raise NybbleError(
            "config.json has an auto_map to the model's own code, which nybble never runs.",
            f"Remove auto_map if the model is a plain {model_type}.",
        )
    return FAMILIES[model_type].layout(config)
