"""`export`, which writes a checkpoint for other tools. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import NybbleError, check_path
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_server.config import ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportConfig:
    """The settings of `export`."""

    format: Literal["dense", "gptq", "awq", "compressed-tensors", "gguf"] = setting(
        "dense", "dense is dequantized. The others keep the codes as they are. With gguf, -o may be a .gguf file."
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = setting(
        None, "Of the weights that are not packed. Default: float32 for dense, which is exact; else as stored."
    )

    def __post_init__(self) -> None:
        check_settings(self)


EXPORT_SETTINGS = [*settings_of(ExportConfig), *settings_of(ModelConfig, "revision")]


@with_keywords(*EXPORT_SETTINGS)
def export(model: str | Path, output: str | Path, *, progress: bool = True, **settings: Any) -> Path:
    """Write a checkpoint that other tools open, with a model card, and return its path."""
    config = build_config(ExportConfig, settings)
    output = Path(check_path("output", output)).expanduser()
    as_file = output.suffix.lower() == ".gguf"
    if as_file and config.format != "gguf":
        raise NybbleError(f"-o names a GGUF file, but --format is {config.format}.", "Use --format gguf.")
    with reporting("Exporting", quiet=not progress):
        source = resolve_model(model, settings["revision"])
        with stage("Importing torch"):
            from nybble_quantize.job.export import export_gguf, export_model

        if config.format == "gguf":
            export_gguf(source, output, config.dtype, as_file=as_file)
        else:
            export_model(source, output, config.format, config.dtype)
    return output
