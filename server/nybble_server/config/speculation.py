"""The value of --speculative-config, which says where draft tokens come from."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nybble_model.declared_types import check_declared_type
from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_object

DraftMethod = Literal["ngram", "draft_model", "mtp"]

_FLAG = "--speculative-config"
_EXAMPLE = '{"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
_METHODS: dict[str, DraftMethod] = {
    "ngram": "ngram",
    "[ngram]": "ngram",
    "draft_model": "draft_model",
    "mtp": "mtp",
    # vLLM's names for the heads of single families:
    "deepseek_mtp": "mtp",
    "glm4_moe_lite_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
_KEY_TYPES: dict[str, type] = {
    "method": str,
    "model": str,
    "revision": str,
    "num_speculative_tokens": int,
    "draft_tensor_parallel_size": int,
    "prompt_lookup_min": int,
    "prompt_lookup_max": int,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeculativeConfig:
    """The source of draft tokens. Prompt lookup runs beside a draft model or a head too."""

    method: DraftMethod
    model: str | None = None  # the draft model's Hub id or folder. The engine is given a folder.
    revision: str | None = None
    max_draft_tokens: int | None = None  # in place of --num-speculative-tokens
    sets_ngram_lengths: bool = False  # which prompt lookup chooses itself, as the log then says


def parse_speculative_config(value: object) -> SpeculativeConfig:
    """Read vLLM's JSON object, and refuse by name whatever in it cannot be honoured."""
    if isinstance(value, SpeculativeConfig):
        return value
    if isinstance(value, Mapping) and isinstance(value.get("model"), os.PathLike):
        value = {**value, "model": os.fspath(value["model"])}
    fields = {key: each for key, each in parse_object(_FLAG, value, _EXAMPLE).items() if each is not None}
    _check_keys(fields)

    model = fields.get("model")
    name = fields.get("method")
    if model in ("ngram", "[ngram]"):  # as vLLM once spelled that method
        name, model = name or model, None
    method = _find_method(name, has_model=model is not None)
    if method == "draft_model" and not (model or "").strip():
        raise NybbleError(f"{_FLAG} names no draft model.", f"Give its folder or Hub id, as in '{_EXAMPLE}'.")
    if method != "draft_model" and (model is not None or "revision" in fields):
        cause = f"{_FLAG} with the method {name} takes no model or revision."
        raise NybbleError(cause, "Leave them out, or use the method draft_model.")
    return SpeculativeConfig(
        method=method,
        model=model,
        revision=fields.get("revision"),
        max_draft_tokens=fields.get("num_speculative_tokens"),
        sets_ngram_lengths="prompt_lookup_min" in fields or "prompt_lookup_max" in fields,
    )


def _check_keys(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        if key not in _KEY_TYPES:
            cause = f"{_FLAG} with {reprlib.repr(key)} is not supported."
            raise NybbleError(cause, "Give only method, model, revision and num_speculative_tokens.")
        check_declared_type(f"{_FLAG}'s {key}", value, _KEY_TYPES[key])
    count = fields.get("num_speculative_tokens", 0)
    if count < 0:
        raise NybbleError(f"{_FLAG}'s num_speculative_tokens cannot be {count}.", "Use 1 or more.")
    if fields.get("draft_tensor_parallel_size", 1) != 1:
        cause = f"{_FLAG} with a draft_tensor_parallel_size other than 1 is not supported."
        raise NybbleError(cause, "Leave it out. Drafts are made on the one rank that samples.")


def _find_method(name: str | None, *, has_model: bool) -> DraftMethod:
    if name is None and has_model:
        return "draft_model"
    if name in _METHODS:
        return _METHODS[name]
    cause = f"{_FLAG} with the method {reprlib.repr(name)} is not supported." if name else f"{_FLAG} has no method."
    raise NybbleError(cause, "Use the method draft_model, mtp or ngram.")
