"""Measures any checkpoint that we can read against its original, a layer at a time and in float32."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from nybble_model.architecture.overrides import Overrides
from nybble_model.backends import pick_device
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import Device
from nybble_model.errors import NybbleError
from nybble_model.nn.layer import DecoderLayer
from nybble_model.source import FolderSource
from nybble_model.storage.content import ModelContent
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.manifest import Evidence
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import check_tokens, first_windows
from nybble_quantize.job.originals import find_original
from nybble_quantize.job.preflight import held_out_windows
from nybble_quantize.job.progress import show_progress
from nybble_quantize.job.resources import computing
from nybble_quantize.quality.evidence import ModelRun, measure

log = logging.getLogger(__name__)

_SAME_PERPLEXITY = 2e-4  # relative; it leaves room for float32 sums in another order


class _Model:
    """An opened and verified model, whose files are watched."""

    def __init__(self, folder: Path, content: ModelContent | None = None, overrides: Overrides | None = None) -> None:
        self.content = content or ModelContent(folder)
        self.checkpoint = Checkpoint(FolderSource(folder, overrides))
        if self.checkpoint.manifest is not None:
            check_files(folder, self.checkpoint.manifest)
        self.checkpoint.verify_checksums()


@computing(None, "Free some, or use fewer --windows or a shorter --seq-len.")
def evaluate_model(
    folder: Path,
    against: Path | None,
    rows: list[Row],
    text: str,
    *,
    overrides: Overrides | None,
    count: int,
    length: int | None,
    device: Device,
    quiet: bool,
) -> dict[str, Any]:
    """The fields of `Evidence` for `count` windows of `rows`, which `text` names.

    The original is `against`, or else the recorded source. Without one, the figures that need it are None.
    `overrides` apply to both models.
    """
    ops = ExactBackend(pick_device(device))
    candidate = _Model(folder, overrides=overrides)
    tokenizer = Tokenizer(against or folder)
    if against is None:
        original = _recorded_original(candidate.checkpoint, tokenizer, ops, quiet=quiet)
        if original is not None and overrides:  # it was recognized as its files describe it
            original = _Model(original.checkpoint.folder, original.content, overrides)
    else:
        original = candidate if against == folder else _Model(against, overrides=overrides)
        manifest = candidate.checkpoint.manifest
        if manifest and manifest.source.digest and manifest.source.digest != original.content.digest:
            log.warning("The model in %s is not the one that the checkpoint was made from.", against)
    models = [candidate] if original is None or original is candidate else [original, candidate]

    specs = [model.checkpoint.spec for model in models]
    if specs[0].vocab_size != specs[-1].vocab_size:
        sizes = f"{specs[0].vocab_size} and {specs[-1].vocab_size}"
        raise NybbleError(f"The two models have vocabularies of {sizes}.", "Give --against the model's own original.")
    context = min(spec.max_position_embeddings for spec in specs)
    if length is not None and not 2 <= length <= context:
        raise NybbleError(f"--seq-len cannot be {length}.", f"Use 2 to {context}, the model's context.")
    windows = first_windows(rows, tokenizer, count=count, length=length or min(512, context))
    check_tokens(windows, specs[0])
    if len(windows[0]) < 2:
        raise NybbleError(f"{text} has only one token, so there is nothing to predict.", "Give a longer text.")

    figures: dict[str, Any] = msgspec.to_builtins(_compare(models, windows, text, ops, "Evaluating", quiet=quiet))
    if original is None:
        figures.update(kl=None, top1=None, original_perplexity=None)
    return figures


def _recorded_original(candidate: Checkpoint, tokenizer: Tokenizer, ops: ExactBackend, *, quiet: bool) -> _Model | None:
    """The model that a nybble checkpoint was made from, if it is still to be had."""
    manifest = candidate.manifest
    if manifest is None:
        return None
    try:
        original = _Model(*find_original(candidate.folder, manifest.source))
        if manifest.source.digest is None and manifest.source.revision is None:
            _check_perplexity(original, manifest.evidence, tokenizer, ops, quiet=quiet)
    except NybbleError as error:
        log.warning("%s Only the perplexity is measured. --against names an original.", error.cause)
        return None
    return original


def _check_perplexity(
    model: _Model, evidence: Evidence, tokenizer: Tokenizer, ops: ExactBackend, *, quiet: bool
) -> None:
    """Where a checkpoint has no digest of its source, the source is known by the perplexity that was recorded of it."""
    spec = model.checkpoint.spec
    windows = held_out_windows(spec, tokenizer, num_predicted=evidence.num_tokens)
    perplexity = _compare([model], windows, evidence.text, ops, "Checking the original", quiet=quiet).perplexity
    if abs(perplexity / evidence.original_perplexity - 1) > _SAME_PERPLEXITY:
        cause = f"The model in {model.checkpoint.folder} lacks the perplexity that was recorded of the source."
        raise NybbleError(cause, "Give its place with --against.")


def _compare(
    models: list[_Model], windows: list[list[int]], text: str, ops: ExactBackend, phase: str, *, quiet: bool
) -> Evidence:
    """The last model against the first. They may be one, which then runs once."""
    checkpoints = [model.checkpoint for model in models]
    runs = []
    with show_progress(quiet=quiet) as progress:
        progress.begin(phase, sum(checkpoint.spec.num_layers for checkpoint in checkpoints))
        for checkpoint in checkpoints:
            stream = Stream(windows, checkpoint, ops)
            for layer in checkpoint.spec.layers:
                stream.advance(DecoderLayer(ops, checkpoint, layer))
                progress.tick()
            runs.append(ModelRun(checkpoint, stream.hidden))
    evidence, _ = measure(windows, runs[0], runs[-1], ops, text=text)
    for model in models:
        model.content.check_unchanged()
    return evidence
