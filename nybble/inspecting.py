"""`inspect`, which describes a checkpoint. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import check_path
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_server.config import EngineConfig, ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class InspectConfig:
    """The settings of `inspect` that `serve` does not have."""

    config_only: bool = setting(False, "Neither download nor read the weights.")
    device_memory: str | None = setting(None, "Plan the memory of such devices: 24GB, 24GiB or 4x24GB.", metavar="SIZE")
    device: Literal["cuda", "cpu"] = setting("cuda", "The kind of device to plan for.")

    def __post_init__(self) -> None:
        check_settings(self)


_PLANNED_SETTINGS = settings_of(
    EngineConfig,
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "kv_cache_dtype",
    "gpu_memory_utilization",
)
INSPECT_SETTINGS = [*settings_of(ModelConfig, "revision"), *settings_of(InspectConfig), *_PLANNED_SETTINGS]


@with_keywords(*INSPECT_SETTINGS)
def inspect(model: str | Path, **settings: Any) -> dict[str, Any]:
    """A checkpoint's format, size, recorded quality and memory needs, as plain data.

    No weights are read with `config_only`, or if `model` is a config.json or a folder without weights.
    With any keyword after `config_only`, the result has a `plan` of each device's memory.
    """
    config = build_config(InspectConfig, settings)
    serving = build_config(EngineConfig, {planned.name: settings[planned.name] for planned in _PLANNED_SETTINGS})
    config_only = config.config_only
    path = Path(check_path("model", model)).expanduser()
    if path.name == "config.json" and path.is_file():
        model = path.parent
        config_only = True
    folder = resolve_model(model, settings["revision"], config_only=config_only)
    from nybble.planning import describe_plan
    from nybble.summary import open_model, summarize

    opened = open_model(folder.path, config_only=config_only)
    plan = None
    if config.device_memory is not None or config.device != "cuda" or serving != EngineConfig():
        plan = describe_plan(opened, serving, config.device_memory, on_gpu=config.device == "cuda")
    return summarize(opened, folder.name) | {"plan": plan}
