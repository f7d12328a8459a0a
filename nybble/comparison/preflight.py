"""Finds every row that cannot work, before anything is quantized."""

from collections.abc import Mapping
from functools import cache

import torch

from nybble.comparison.plan import Pair, RowFaults
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.progress import tracked
from nybble_model.storage.hub import resolve_model
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.allocation.allocator import Allocator
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import blank_windows, calibration_windows, check_tokens
from nybble_quantize.job.kinship import are_tokenizers_alike, find_other_base, has_tokenizer
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.memory import check_memory
from nybble_quantize.job.preflight import held_out_windows
from nybble_quantize.job.scored_models import ReadModel
from nybble_quantize.job.target import check_target
from nybble_quantize.job.writer_plan import check_writer_fits, plan_writer


def check_pairs(
    pairs: list[Pair],
    source: Checkpoint,
    tokenizer: Tokenizer,
    calibration: list[Row],
    device: torch.device,
    faults: RowFaults,
) -> None:
    """Try each recipe against the model's shapes, the text and the free memory."""

    @cache
    def texts(samples: int | None, seq_len: int | None, writes_text: bool) -> Texts:
        windows = []
        if samples and seq_len and writes_text:
            windows = blank_windows(samples, seq_len)
        elif samples and seq_len:
            windows = calibration_windows(calibration, tokenizer, count=samples, length=seq_len)
            check_tokens(windows, source.spec)
        return Texts(held_out=held_out_windows(source.spec, tokenizer, num_predicted=1), calibration=windows)

    for pair in tracked("Checking the methods", pairs):
        try:
            recipe = pair.recipe.resolved(source.spec)
            check_target(source, recipe)
            allocator = Allocator(source, recipe)
            if recipe.allocation == "uniform":
                allocator.uniform()  # the target's format may lack that width
            check_memory(source, recipe, texts(recipe.samples, recipe.seq_len, recipe.writes_text), device)
            if recipe.writes_text:
                on_gpu = device.type == "cuda"
                check_writer_fits(plan_writer(source, source.num_parameters, recipe, on_gpu=on_gpu), device)
        except NybbleError as error:
            faults.add(pair.name, error)


def open_checkpoints(
    places: Mapping[str, str],
    original: ReadModel,
    tokenizer: Tokenizer,
    seq_len: int,
    ops: ExactBackend,
    faults: RowFaults,
) -> dict[str, ReadModel]:
    """The existing checkpoints that are copies of the original and take windows of `seq_len`, by name."""
    models = {}
    for name, place in tracked("Checking the checkpoints", places.items()):
        try:
            model = ReadModel(resolve_model(place, takes_gguf=True))
            _check_same_base(model, original, tokenizer, ops)
            if model.checkpoint.spec.max_position_embeddings < seq_len:
                raise NybbleError(f"Its context is only {model.context} tokens.", "Use that as --seq-len.")
        except NybbleError as error:
            faults.add(name, error)
        else:
            models[name] = model
    return models


def _check_same_base(model: ReadModel, original: ReadModel, tokenizer: Tokenizer, ops: ExactBackend) -> None:
    name = original.opened.name
    folder = model.opened.path
    if has_tokenizer(folder) and not are_tokenizers_alike(Tokenizer(folder), tokenizer):
        raise NybbleError(f"It has a different tokenizer than {name}.", "Compare it with its own base model.")
    difference = find_other_base(model, original, tokenizer, ops)
    if difference is not None:
        remedy = "Compare it with its own base model, or score it with `nybble eval --against`."
        raise NybbleError(f"Its base model is not {name}: {difference}.", remedy)
