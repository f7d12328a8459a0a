"""The functions that make a checkpoint and measure what it lost. `model` is a folder or a Hub id.

Each imports what it needs when called, so that `nybble serve` and `--help` do not wait for torch.
"""

from pathlib import Path

from nybble_model.compute import Device
from nybble_model.hub import resolve_model
from nybble_quantize.recipe import Method, Recipe


def quantize(
    model: str | Path,
    output: str | Path,
    *,
    method: Method = "auto",
    bits: int = 4,
    group_size: int | None = None,
    calibration: str | Path | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: Device = "auto",
    revision: str | None = None,
    progress: bool = True,
) -> Path:
    """Write a packed checkpoint to `output`, which must be absent or empty, and return its path."""
    recipe = Recipe(
        method=method,
        bits=bits,
        group_size=group_size,
        calibration=None if calibration is None else Path(calibration).expanduser(),
        samples=samples,
        seq_len=seq_len,
        device=device,
    )
    source, output = resolve_model(model, revision), Path(output).expanduser()
    from nybble_quantize.pipeline import quantize_model

    quantize_model(source, output, recipe, quiet=not progress)
    return output
