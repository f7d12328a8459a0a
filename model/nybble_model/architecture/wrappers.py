"""Wrappers: models that hold a text decoder beside towers for images or sound.

The decoder is taken out where a model is opened. So families, checkpoints and exports know only plain text models.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nybble_model.architecture.config import Config

# Where the wrapper states one of these, it holds for the decoder too.
_OUTER_KEYS = (
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "tie_word_embeddings",
    "tokenizer_class",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
)
# transformers has had both orders, on disk and in memory. A dot is escaped where the name is a regular expression.
_HEAD = re.compile(r"language_model\\?\.lm_head")
_DECODER = re.compile(r"(model\\?\.)?language_model(\\?\.model\b)?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Wrapper:
    """The wrappers of one `model_type`."""

    # The types of decoder that it may hold, each with its class as a model of its own. The first is the default.
    decoders: Mapping[str, str]
    towers: tuple[str, ...]  # the modules that text does not pass through
    # For a decoder that transformers has only inside this wrapper: its settings as those of a type that stands alone.
    translate: Callable[[Config], Config] | None = None

    def decoder_config(self, config: Config) -> dict[str, Any]:
        """The contents of the config.json that the decoder would have on its own."""
        inner = config.child("text_config")
        if self.translate is not None:
            inner = self.translate(inner)
        model_type = inner.choice("model_type", list(self.decoders), next(iter(self.decoders)))
        outer = {key: config.fields[key] for key in _OUTER_KEYS if config.fields.get(key) is not None}
        if outer.keys() & {"dtype", "torch_dtype"}:
            inner = Config({key: value for key, value in inner.fields.items() if key not in ("dtype", "torch_dtype")})
        # A class with another head, such as a classifier's, keeps its name and is refused by it.
        others = [name for name in config.strings("architectures") if not name.endswith("ForConditionalGeneration")]
        identity = {"model_type": model_type, "architectures": others or [self.decoders[model_type]]}
        return {**inner.fields, **outer, **identity}

    def is_in_tower(self, name: str) -> bool:
        """Whether a tensor or a module belongs to a tower."""
        return name.removeprefix("model.").partition(".")[0] in self.towers


def _as_qwen3_moe(inner: Config) -> Config:
    """Qwen3-VL's decoder has a position on each of three axes. In text they are equal, which leaves plain RoPE."""
    inner.require("model_type", "qwen3_vl_moe_text")
    fields = {"num_key_value_heads": 16, "max_position_embeddings": 128_000, "rope_theta": 500_000.0, **inner.fields}
    for key in ("rope_parameters", "rope_scaling"):
        parameters = inner.child(key).fields
        if parameters:
            fields[key] = {name: value for name, value in parameters.items() if not name.startswith("mrope_")}
    return Config(fields | {"model_type": "qwen3_moe", "norm_topk_prob": True, "use_sliding_window": False})


_LLAVA_TOWERS = ("vision_tower", "multi_modal_projector")
_GEMMA4_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")

WRAPPERS = {
    "gemma3": Wrapper(decoders={"gemma3_text": "Gemma3ForCausalLM"}, towers=_LLAVA_TOWERS),
    "qwen3_vl_moe": Wrapper(decoders={"qwen3_moe": "Qwen3MoeForCausalLM"}, towers=("visual",), translate=_as_qwen3_moe),
    "qwen3_5": Wrapper(decoders={"qwen3_5_text": "Qwen3_5ForCausalLM"}, towers=("visual",)),
    "qwen3_5_moe": Wrapper(decoders={"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}, towers=("visual",)),
    "gemma4": Wrapper(decoders={"gemma4_text": "Gemma4ForCausalLM"}, towers=_GEMMA4_TOWERS),
    "gemma4_unified": Wrapper(decoders={"gemma4_unified_text": "Gemma4UnifiedForCausalLM"}, towers=_GEMMA4_TOWERS),
    "mistral3": Wrapper(
        decoders={"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"}, towers=_LLAVA_TOWERS
    ),
}


# transformers saves these decoders, once taken out of their wrappers, under the names that they had inside.
_SAVED_UNDER_WRAPPERS_NAMES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def find_wrapper(fields: Mapping[str, Any]) -> Wrapper | None:
    """The wrapper that the contents of a config.json describe, if they do."""
    return WRAPPERS.get(Config(fields).get("model_type", str, ""))


def find_naming_wrapper(fields: Mapping[str, Any]) -> Wrapper | None:
    """The wrapper whose names the tensors of the model with that config.json may have."""
    model_type = Config(fields).get("model_type", str, "")
    return WRAPPERS.get(_SAVED_UNDER_WRAPPERS_NAMES.get(model_type, model_type))


def unwrapped_name(name: str) -> str:
    """A wrapper's name for a tensor or a module of its decoder, or a pattern of such names, as the decoder has it."""
    return _DECODER.sub("model", _HEAD.sub("lm_head", name))
