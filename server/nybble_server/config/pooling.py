"""The settings that say whether a model embeds text or generates it, and how it pools."""

import reprlib
from dataclasses import dataclass
from typing import Any, Literal

from nybble_model.architecture.embedder import PoolingMode
from nybble_model.declared_types import check_declared_type
from nybble_model.errors import NybbleError, check_choice, check_positive
from nybble_model.settings import check_settings, setting
from nybble_model.spellings import parse_object

_FLAG = "--pooler-config"
_MODES: dict[str, PoolingMode] = {"LAST": "lasttoken", "MEAN": "mean", "CLS": "cls"}
_KEY_TYPES: dict[str, type] = {"pooling_type": str, "use_activation": bool, "dimensions": int, "task": str}
_OTHER_NAMES = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}  # in other versions of vLLM


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolerOverrides:
    """What --pooler-config changes. None leaves a thing as the model's files have it."""

    mode: PoolingMode | None = None
    normalize: bool | None = None
    dimensions: int | None = None


def parse_pooler_config(value: object) -> PoolerOverrides:
    """Read vLLM's JSON object, and refuse by name whatever in it cannot be honoured."""
    if isinstance(value, PoolerOverrides):
        return value
    fields: dict[str, Any] = {}
    for key, given in parse_object(_FLAG, value, '{"pooling_type": "MEAN"}').items():
        if given is None or (key == "enable_chunked_processing" and given is False):
            continue
        name = _OTHER_NAMES.get(key, key)
        if name not in _KEY_TYPES:
            cause = f"{_FLAG} with {reprlib.repr(key)} is not supported."
            raise NybbleError(cause, "Give only pooling_type, use_activation and dimensions.")
        check_declared_type(f"{_FLAG}'s {key}", given, _KEY_TYPES[name])
        if fields.setdefault(name, given) != given:
            raise NybbleError(f"{_FLAG}'s {key} contradicts another of its keys.", "Keep one of the two.")
    check_choice(f"{_FLAG}'s task", fields.get("task", "embed"), ["embed"])
    mode = None
    if "pooling_type" in fields:
        check_choice(f"{_FLAG}'s pooling_type", fields["pooling_type"].upper(), list(_MODES))
        mode = _MODES[fields["pooling_type"].upper()]
    if "dimensions" in fields:
        check_positive(f"{_FLAG}'s dimensions", fields["dimensions"])
    return PoolerOverrides(mode=mode, normalize=fields.get("use_activation"), dimensions=fields.get("dimensions"))


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingConfig:
    """The settings of embeddings, under vLLM's names."""

    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto", "Whether the model generates text or embeds it (pooling). auto: as its files say."
    )
    convert: Literal["auto", "none", "embed"] = setting(
        "auto", "embed: have a generative model embed text. none: refuse to."
    )
    pooler_config: PoolerOverrides | None = setting(
        None,
        "vLLM's JSON object that changes an embedder's pooling_type, use_activation (normalizing) or dimensions.",
        convert=parse_pooler_config,
        metavar="JSON",
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.runner == "generate" and self.convert == "embed":
            raise NybbleError("--convert embed contradicts --runner generate.", "Keep one of them.")
