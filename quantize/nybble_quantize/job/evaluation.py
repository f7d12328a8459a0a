"""Measures any checkpoint that we can read against its original, a layer at a time and in float32."""

from pathlib import Path

from nybble_model.backends import pick_device
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import Device
from nybble_model.errors import NybbleError
from nybble_model.nn.layer import DecoderLayer
from nybble_model.storage.manifest import Evidence
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import check_tokens, first_windows
from nybble_quantize.job.progress import show_progress
from nybble_quantize.job.resources import computing
from nybble_quantize.quality.evidence import ModelRun, measure


@computing(None, "Free some, or use fewer --windows or a shorter --seq-len.")
def evaluate_model(
    candidate: Path,
    original: Path,
    rows: list[Row],
    text: str,
    *,
    count: int,
    length: int | None,
    device: Device,
    quiet: bool,
) -> Evidence:
    """Compare two models on `count` windows of `rows`, which `text` names. They may be one, which then runs once."""
    models = [Checkpoint(folder) for folder in dict.fromkeys((original, candidate))]
    if len({model.spec.vocab_size for model in models}) > 1:
        sizes = " and ".join(str(model.spec.vocab_size) for model in models)
        raise NybbleError(f"The two models have vocabularies of {sizes}.", "Give --against the model's own original.")
    context = min(model.spec.max_position_embeddings for model in models)
    if length is not None and not 2 <= length <= context:
        raise NybbleError(f"--seq-len cannot be {length}.", f"Use 2 to {context}, the model's context.")
    windows = first_windows(rows, Tokenizer(original), count=count, length=length or min(512, context))
    check_tokens(windows, models[0].spec)
    if len(windows[0]) < 2:
        raise NybbleError(f"{text} has only one token, so there is nothing to predict.", "Give a longer text.")

    ops = ExactBackend(pick_device(device))
    runs = []
    with show_progress(quiet=quiet) as progress:
        progress.begin("Evaluating", sum(model.spec.num_layers for model in models))
        for model in models:
            model.verify_checksums()
            stream = Stream(windows, model, ops)
            for layer in model.spec.layers:
                stream.advance(DecoderLayer(ops, model, layer))
                progress.tick()
            runs.append(ModelRun(model, stream.hidden))
    evidence, _ = measure(windows, runs[0], runs[-1], ops, text=text)
    return evidence
