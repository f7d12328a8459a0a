"""`export`, which writes a checkpoint for other tools. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import check_path
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.content import ModelContent
from nybble_model.storage.hub import resolve_model
from nybble_server.config import ModelConfig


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


EXPORT_SETTINGS = [*settings_of(ExportConfig), *settings_of(ModelConfig, "revision")]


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
