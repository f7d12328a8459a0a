"""The functions that make a checkpoint and measure what it lost. `model` is a folder or a Hub id.

Each imports what it needs when called, so that `nybble serve` and `--help` do not wait for torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from nybble_model.compute import Device
from nybble_model.errors import NybbleError, check_choice, check_positive
from nybble_model.storage.folder import MANIFEST, ModelFolder
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.manifest import read_manifest
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import Allocation, Fit, Method, Recipe, Target


def quantize(
    model: str | Path,
    output: str | Path,
    *,
    method: Method = "auto",
    bits: float | None = None,
    fit: str | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    group_size: int | None = None,
    allocation: Allocation = "auto",
    overrides: Sequence[str] = (),
    target: Target = "nybble",
    calibration: str | Path | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: Device = "auto",
    revision: str | None = None,
    progress: bool = True,
) -> Path:
    """Write a packed checkpoint to `output`, which must be absent or empty, and return its path."""
    if fit is None and (max_model_len is not None or max_num_seqs is not None):
        raise NybbleError("--max-model-len and --max-num-seqs describe the load for --fit.", "Add it, or drop them.")
    num_seqs = 1 if max_num_seqs is None else max_num_seqs
    recipe = Recipe(
        method=method,
        bits=bits,
        fit=None if fit is None else Fit(devices=fit, max_model_len=max_model_len, max_num_seqs=num_seqs),
        group_size=group_size,
        allocation=allocation,
        overrides=(overrides,) if isinstance(overrides, str) else tuple(overrides),
        target=target,
        calibration=None if calibration is None else str(calibration),
        samples=samples,
        seq_len=seq_len,
        device=device,
    )
    rows = None if calibration is None else corpora.read_rows(calibration)  # before a long download
    source, output = resolve_model(model, revision), Path(output).expanduser()
    from nybble_quantize.job.pipeline import quantize_model

    quantize_model(source, output, recipe, rows=rows, quiet=not progress)
    return output


def evaluate(
    model: str | Path,
    text: str | Path | None = None,
    *,
    against: str | Path | None = None,
    windows: int = 16,
    seq_len: int | None = None,
    device: Device = "auto",
    revision: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """KL divergence, top-1 agreement and perplexity on the start of `text`, by default the built-in held-out text.

    `against` defaults to the source that a nybble checkpoint records. With neither, only the perplexity is known
    and the other figures are None.
    """
    check_positive("--windows", windows)
    check_choice("--device", device, get_args(Device))
    rows = corpora.read_rows(corpora.HELD_OUT if text is None else text)
    candidate = resolve_model(model, revision)
    original = _recorded_source(candidate) if against is None else resolve_model(against)
    from nybble_quantize.job.evaluation import evaluate_model

    name = corpora.HELD_OUT_NAME if text is None else corpora.short_name(str(text))
    folders = candidate.path, (original or candidate).path
    evidence = evaluate_model(*folders, rows, name, count=windows, length=seq_len, device=device, quiet=not progress)
    unknown = () if original else ("kl", "top1", "original_perplexity")
    return dict(msgspec.to_builtins(evidence)) | dict.fromkeys(unknown)


def _recorded_source(folder: ModelFolder) -> ModelFolder | None:
    if not (folder.path / MANIFEST).is_file():
        return None
    source = read_manifest(folder.path).source
    if source.revision is None and not (Path(source.model).is_absolute() and Path(source.model).is_dir()):
        raise NybbleError(f"The checkpoint's source, {source.model}, is not here.", "Give its place with --against.")
    return resolve_model(source.model, source.revision)
