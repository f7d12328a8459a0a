"""The functions that describe and convert checkpoints. `model` is a folder or a Hub id.

Each imports what it needs when called, so that `nybble serve` and `--help` do not wait for torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import check_path
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.content import ModelContent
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


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportConfig:
    """The settings of `export`."""

    format: Literal["dense", "gptq", "compressed-tensors"] = setting(
        "dense", "dense is dequantized. The other two keep the codes as they are."
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = setting(
        None, "Of the weights that are not packed. Default: float32 for dense, which is exact; else as stored."
    )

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
EXPORT_SETTINGS = [*settings_of(ExportConfig), *settings_of(ModelConfig, "revision")]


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


@with_keywords(*EXPORT_SETTINGS)
def export(model: str | Path, output: str | Path, **settings: Any) -> Path:
    """Write a checkpoint that other tools open, and return its path."""
    config = build_config(ExportConfig, settings)
    output = Path(check_path("output", output)).expanduser()
    folder = resolve_model(model, settings["revision"])
    from nybble_model.checkpoint import Checkpoint
    from nybble_model.export.compressed_tensors import CompressedTensorsExport
    from nybble_model.export.dense import export_dense
    from nybble_model.export.gptq import GptqExport

    content = ModelContent(folder.path)
    checkpoint = Checkpoint(folder.path)
    if config.format == "dense":
        export_dense(checkpoint, content, output, config.dtype or "float32")
    elif config.format == "gptq":
        GptqExport(checkpoint).write(content, output, config.dtype)
    else:
        CompressedTensorsExport(checkpoint).write(content, output, config.dtype)
    return output
