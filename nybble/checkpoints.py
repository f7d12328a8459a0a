"""The functions that describe and convert checkpoints. `model` is a folder or a Hub id.

Each imports what it needs when called, so that `nybble serve` and `--help` do not wait for torch.
"""

from pathlib import Path
from typing import Any, Literal

from nybble_model.errors import check_choice
from nybble_model.hub import resolve_model

ExportFormat = Literal["dense"]
ExportDtype = Literal["float32", "float16", "bfloat16"]


def inspect(model: str | Path, *, revision: str | None = None) -> dict[str, Any]:
    """A checkpoint's format, size, recorded quality and memory needs, as plain data."""
    folder = resolve_model(model, revision)
    from nybble.summary import summarize

    return summarize(folder)


def export(
    model: str | Path,
    output: str | Path,
    *,
    format: ExportFormat = "dense",
    dtype: ExportDtype = "float32",
    revision: str | None = None,
) -> Path:
    """Write an ordinary transformers checkpoint of the dequantized weights, and return its path."""
    check_choice("--format", format, ("dense",))
    folder, output = resolve_model(model, revision), Path(output).expanduser()
    from nybble_model.checkpoint import Checkpoint
    from nybble_model.export import export_dense

    export_dense(Checkpoint(folder.path), output, dtype)
    return output
