"""adapter_config.json: which modules an adapter changes, and by how much. Any other option is refused by name."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from nybble_model.errors import NybbleError, first_line

T = TypeVar("T")

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and use the result as the model."

# They describe the training, or count only together with a value or a tensor that is refused.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out"),
    *("bias", "ensure_weight_tying", "megatron_core", "qalora_group_size", "velora_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")
# The others, such as PiSSA's, subtract the adapter's first value from the base's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_FIRST_NUMBER = r".*?\.[^.]*\.(?P<layer>\d+)\."


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterConfig:
    """The options that we implement, with PEFT's names and defaults. Modules go by their names in the adapter."""

    peft_type: str = "LORA"
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    def rank(self, module: str) -> int:
        """The rank of a module's adapter."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """The factor on a module's B @ A."""
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def excluding_option(self, module: str) -> str | None:
        """The option for which PEFT would leave a module without an adapter, if there is one."""
        if self.exclude_modules and _is_named(module, self.exclude_modules):
            return "exclude_modules"
        if self.target_modules is None or self.target_modules == "all-linear":
            return None
        if not _is_named(module, self.target_modules):
            return "target_modules"
        layers = _as_list(self.layers_to_transform)
        if not layers or isinstance(self.target_modules, str) or module in self.target_modules:
            return None
        return None if self._layer_of(module) in layers else "layers_to_transform"

    def _layer_of(self, module: str) -> int | None:
        names: list[str] = _as_list(self.layers_pattern or None)
        for pattern in [rf"(?:^|.*?\.){name}\.(?P<layer>\d+)\." for name in names] or [_FIRST_NUMBER]:
            match = re.match(pattern, module)
            if match:
                return int(match["layer"])
        return None


def parse_config(data: bytes, source: str) -> AdapterConfig:
    """The options in an adapter_config.json. `source` names the adapter in errors."""
    try:
        fields = json.loads(data)
        if isinstance(fields, dict):
            _refuse_other_options(fields, source)
        config = msgspec.convert(fields, AdapterConfig)
        for pattern in _regular_expressions(config):
            re.compile(pattern)
    except (ValueError, RecursionError, re.error, msgspec.ValidationError) as error:
        cause = f"The adapter_config.json of {source} is not valid: {first_line(error)}."
        raise NybbleError(cause, "Restore the file that PEFT saved.") from None
    if config.task_type not in _TASKS:
        raise _unsupported(source, "task_type", config.task_type, "Use an adapter for a causal language model.")
    if config.init_lora_weights not in _PLAIN_INITIALIZATIONS:
        remedy = "Save it as a plain adapter, with save_pretrained's path_initial_model_for_weight_conversion."
        raise _unsupported(source, "init_lora_weights", config.init_lora_weights, remedy)
    return config


def _refuse_other_options(fields: Mapping[str, Any], source: str) -> None:
    """PEFT's variants are all off by default, so one that a later version adds is refused too."""
    if fields.get("peft_type", "LORA") != "LORA":
        raise _unsupported(source, "peft_type", fields["peft_type"], MERGE_WITH_PEFT)
    for name, value in fields.items():
        if value and name not in _HARMLESS and name not in AdapterConfig.__dataclass_fields__:
            raise _unsupported(source, name[:100], value, MERGE_WITH_PEFT)


def _unsupported(source: str, option: str, value: object, remedy: str) -> NybbleError:
    cause = f"The adapter {source} sets {option} to {reprlib.repr(value)}, which nybble does not implement."
    return NybbleError(cause, remedy)


def _regular_expressions(config: AdapterConfig) -> Iterable[str]:
    yield from (names for names in (config.target_modules, config.exclude_modules) if isinstance(names, str))
    for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ()), *_as_list(config.layers_pattern)):
        yield f"({pattern})"  # as it is used, where a flag that is not at the start is an error


def _as_list(value: list[T] | T | None) -> list[T]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _is_named(module: str, names: list[str] | str) -> bool:
    """A list holds the ends of modules' names, and a single text is a regular expression."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names)


def _first_match(by_pattern: Mapping[str, T] | None, module: str, default: T) -> T:
    for pattern, value in (by_pattern or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default
