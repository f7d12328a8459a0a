"""What is read and checked before the slow work begins."""

import logging
from dataclasses import replace

import torch

from nybble_kernels.packing import ceil_div, row_chunks
from nybble_kernels.weights import DenseWeight
from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.progress import tracked
from nybble_model.storage.manifest import CalibrationRecord, OwnTextRecord
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.data.windows import blank_windows, calibration_windows, check_tokens, spread_windows
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.writer_plan import WriterPlan
from nybble_quantize.methods.solver import check_finite, oversize_note
from nybble_quantize.quality.evidence import PROBE_TOKENS, num_evidence_windows

log = logging.getLogger(__name__)

_HELD_OUT_WINDOW = 256


def read_texts(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    recipe: Recipe,
    rows: list[corpora.Row] | None,
    device: torch.device,
    writer: WriterPlan | None,
) -> tuple[Texts, CalibrationRecord | None, list[str]]:
    """The tokenized texts, the manifest's record of the calibration text, and notes of where that falls short.

    With a `writer`, the record says how much text the model is to add, and the windows are blank until it has.
    """
    spec = checkpoint.spec
    if recipe.measures_loss:
        length = min(_HELD_OUT_WINDOW, spec.max_position_embeddings)
        num_windows = num_evidence_windows(checkpoint.num_parameters, device, length=length)
        held_out = held_out_windows(spec, tokenizer, num_predicted=num_windows * (length - 1))
    else:
        (window,) = held_out_windows(spec, tokenizer, num_predicted=1)
        held_out = [window[:PROBE_TOKENS]]
    if not recipe.reads_text:
        return Texts(held_out=held_out, calibration=[], measures_loss=recipe.measures_loss), None, []

    assert rows is not None and recipe.samples and recipe.seq_len
    windows = calibration_windows(rows, tokenizer, count=recipe.samples, length=recipe.seq_len)
    if rows or writer is None:
        check_tokens(windows, spec)
    own_text = None
    num_missing = recipe.num_tokens - sum(map(len, windows))
    if writer is not None and num_missing > 0:
        assert writer.recipe.bits
        own_text = OwnTextRecord(num_tokens=num_missing, bits=writer.recipe.bits)
        windows = blank_windows(recipe.samples, recipe.seq_len)
    name = recipe.text_name
    if recipe.writes_text and own_text is None:  # the built-in corpus is enough, or all that there is
        name = replace(recipe, calibration=corpora.BUILT_IN).text_name
    num_tokens = sum(map(len, windows))
    notes = []
    if num_tokens < recipe.samples * recipe.seq_len:
        asked = f"{recipe.samples} x {recipe.seq_len}"
        notes.append(f"The calibration text has {num_tokens} tokens, fewer than the {asked} asked for.")
    if num_tokens < spec.widest_input:
        notes.append(
            f"{num_tokens} calibration tokens cannot describe a layer of {spec.widest_input} inputs, so its "
            "Hessian is damped heavily. Expect little gain over no calibration; use more text."
        )
    for note in notes:
        log.warning(note)
    record = CalibrationRecord(
        text=name, samples=len(windows), seq_len=recipe.seq_len, num_tokens=num_tokens, own_text=own_text
    )
    return Texts(held_out=held_out, calibration=windows, measures_loss=recipe.measures_loss), record, notes


def held_out_windows(spec: ModelSpec, tokenizer: Tokenizer, *, num_predicted: int) -> list[list[int]]:
    """The windows of the built-in held-out text in which that many tokens are predicted: all but each one's first."""
    length = min(_HELD_OUT_WINDOW, spec.max_position_embeddings)
    count = max(1, ceil_div(num_predicted, length - 1))
    windows = spread_windows(corpora.read_rows(corpora.HELD_OUT), tokenizer, count=count, length=length)
    check_tokens(windows, spec)
    return windows


def check_weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Read all the weights once: one NaN would spoil the statistics of every other layer.

    Returns a note for each matrix that cannot be quantized.
    """
    for name, vector in checkpoint.vectors.items():
        check_finite(name, vector.read())
    in_layers = [module for site in checkpoint.spec.sites() if site.stays_dense for module in site.modules]
    always_dense = {*checkpoint.layout.unquantized, *in_layers}
    notes = {}
    for module, matrix in tracked("Checking the weights", checkpoint.matrices.items()):
        for rows in row_chunks(matrix.shape):
            weight = matrix.read(rows)
            values = weight.values if isinstance(weight, DenseWeight) else weight.dequantize()
            extremes = torch.stack(values.aminmax())  # a NaN shows in them too
            check_finite(f"{module}.weight", extremes)
            note = oversize_note(module, extremes)
            if note is not None and module not in always_dense:
                notes[module] = note
    return notes
