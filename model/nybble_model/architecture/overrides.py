"""Deliberate changes to config.json, as `--hf-overrides` gives them. They are applied in memory."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import FAMILIES
from nybble_model.architecture.family import HARMLESS_EVERYWHERE, REQUIRED_EVERYWHERE, Family
from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_object

Overrides = dict[str, Any]

_FLAG = "--hf-overrides"
_READ_BY_THE_LOADER = (
    *("architectures", "auto_map", "dtype", "model_type", "torch_dtype"),
    *("is_matryoshka", "matryoshka_dimensions"),
)
_DESCRIBE_FILES = ("quantization_config", "transformers_weights")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

# The top-level keys of RoPE's old spelling, with the layer type and the parameter that each stands for.
_OLD_ROPE_KEYS = {
    "rope_theta": ("full_attention", "rope_theta"),
    "rope_local_base_freq": ("sliding_attention", "rope_theta"),
    "rotary_emb_base": ("full_attention", "rope_theta"),
    "partial_rotary_factor": ("full_attention", "partial_rotary_factor"),
    "rotary_pct": ("full_attention", "partial_rotary_factor"),
}
_UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor")  # the parameters that a new scaling leaves as they are
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def parse_overrides(value: object) -> Overrides:
    """The overrides in a JSON text or a mapping."""
    return parse_object(_FLAG, value, example='{"max_position_embeddings": 8192}')


def apply_overrides(config: Mapping[str, Any], overrides: Overrides | None) -> dict[str, Any]:
    """The config with each of these keys replaced. Raises NybbleError for a key that would have no effect."""
    if not overrides:
        return dict(config)
    # vLLM's users name a wrapper's keys so. `config` is already that of its decoder.
    overrides = {**overrides, **Config(overrides, _FLAG).child("text_config").fields}
    overrides.pop("text_config", None)
    changed = {**config, **overrides}
    family = FAMILIES.get(Config(changed).get("model_type", str, ""))
    if family is None:
        return changed  # `read_layout` refuses it
    for key, value in overrides.items():
        if key not in config or value != config[key]:
            _check_key(key, family, is_removal=value is None and key in config)
    if "torch_dtype" in overrides and "dtype" not in overrides:
        changed["dtype"] = overrides["torch_dtype"]
    if overrides.keys() & {"rope_parameters", "rope_scaling", *_OLD_ROPE_KEYS}:
        _restate_rope(changed, Config(config), Config(overrides, _FLAG), family)
    return changed


def _check_key(key: str, family: Family, *, is_removal: bool) -> None:
    if key in _DESCRIBE_FILES:
        raise NybbleError(f"{_FLAG} cannot change {key}, which describes the weight files.", "Leave it out.")
    if key in _TOKEN_KEYS:
        remedy = "Use --tokenizer, or stop_token_ids in a request."
        raise NybbleError(f"{_FLAG} cannot change {key}, which the tokenizer and generation settings give.", remedy)
    read = [*family.reads, *family.requires, *REQUIRED_EVERYWHERE, *_READ_BY_THE_LOADER]
    if is_removal or key in read or key in HARMLESS_EVERYWHERE:
        return
    similar = difflib.get_close_matches(key, read, n=1)
    remedy = f"Did you mean {similar[0]}?" if similar else "Leave it out."
    raise NybbleError(f"{_FLAG} sets {reprlib.repr(key)}, which has no effect on a model of this type.", remedy)


def _restate_rope(changed: dict[str, Any], config: Config, overrides: Config, family: Family) -> None:
    """Put all RoPE settings into `changed["rope_parameters"]`.

    The file and the overrides may use different spellings. Left side by side, one would hide the other.
    """
    has_layer_types = family.has_ropes_by_layer_type
    ropes = _ropes_by_layer_type(config, has_layer_types)
    for layer_type, new in _ropes_by_layer_type(overrides, has_layer_types).items():
        unscaled = {key: value for key, value in ropes.get(layer_type, {}).items() if key in _UNSCALED_ROPE}
        ropes[layer_type] = unscaled | new
        if _ORIGINAL_CONTEXT in new and _ORIGINAL_CONTEXT not in overrides.fields:
            changed.pop(_ORIGINAL_CONTEXT, None)
    for key, (layer_type, parameter) in _OLD_ROPE_KEYS.items():
        if key in overrides.fields and key in family.reads:
            ropes.setdefault(layer_type, {})[parameter] = overrides.fields[key]
    changed.pop("rope_scaling", None)
    changed["rope_parameters"] = ropes if has_layer_types else ropes.get("full_attention")


def _ropes_by_layer_type(config: Config, has_layer_types: bool) -> dict[str, dict[str, Any]]:
    """The sets of parameters that `rope_parameters` and `rope_scaling` state. A null states an empty set."""
    parameters = config.child("rope_parameters")
    scaling: dict[str, Any] = config.get("rope_scaling", dict, {})
    if not has_layer_types:
        is_stated = "rope_parameters" in config.fields or "rope_scaling" in config.fields
        return {"full_attention": dict(scaling or parameters.fields)} if is_stated else {}

    layer_types = [name for name in ("full_attention", "sliding_attention") if name in parameters.fields]
    if parameters.fields and not layer_types:
        config.reject("rope_parameters", "it must have one set for each layer type")
    ropes = {name: dict(parameters.child(name).fields) for name in layer_types}
    if "type" in scaling and "rope_type" not in scaling:
        config.reject("rope_scaling", "its type must be under rope_type")
    if "rope_scaling" in config.fields:
        ropes["full_attention"] = ropes.get("full_attention", {}) | scaling
    return ropes
