"""What is read and checked before the slow work begins."""

import logging

import torch

from nybble_kernels.packing import row_chunks
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import free_memory_bytes
from nybble_model.storage.manifest import CalibrationRecord
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.data.windows import calibration_windows, check_tokens, spread_windows
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.methods.solver import check_range
from nybble_quantize.quality.evidence import affordable_tokens

log = logging.getLogger(__name__)

_HELD_OUT_WINDOW = 256


def read_texts(
    checkpoint: Checkpoint, tokenizer: Tokenizer, recipe: Recipe, rows: list[corpora.Row] | None, device: torch.device
) -> tuple[Texts, CalibrationRecord | None, list[str]]:
    """With the record of the calibration text, and notes of where it falls short."""
    spec = checkpoint.spec
    length = min(_HELD_OUT_WINDOW, spec.max_position_embeddings)
    count = max(1, (recipe.evidence_tokens or affordable_tokens(checkpoint.num_parameters, device)) // length)
    held_out = spread_windows(corpora.read_rows(corpora.HELD_OUT), tokenizer, count=count, length=length)
    check_tokens(held_out, spec)
    if not recipe.reads_text:
        return Texts(held_out=held_out, calibration=[]), None, []

    assert recipe.samples and recipe.seq_len
    rows = rows or corpora.read_rows(recipe.calibration or corpora.CALIBRATION)
    windows = calibration_windows(rows, tokenizer, count=recipe.samples, length=recipe.seq_len)
    check_tokens(windows, spec)
    num_tokens, notes = sum(map(len, windows)), []
    if num_tokens < recipe.samples * recipe.seq_len:
        asked = f"{recipe.samples} x {recipe.seq_len}"
        notes.append(f"The calibration text has {num_tokens} tokens, fewer than the {asked} asked for.")
    if num_tokens < spec.intermediate_size:
        notes.append(
            f"{num_tokens} calibration tokens cannot describe a layer of {spec.intermediate_size} inputs, so its "
            "Hessian is damped heavily. Expect little gain over no calibration; use more text."
        )
    for note in notes:
        log.warning(note)
    name = corpora.short_name(recipe.calibration or "built-in corpus")
    record = CalibrationRecord(text=name, samples=len(windows), seq_len=recipe.seq_len, num_tokens=num_tokens)
    return Texts(held_out=held_out, calibration=windows), record, notes


def check_memory(checkpoint: Checkpoint, recipe: Recipe, texts: Texts, device: torch.device) -> None:
    spec, steps = checkpoint.spec, recipe.steps
    per_token = (1 + steps.carry) * spec.hidden_size + spec.intermediate_size
    states = 4 * (per_token * sum(map(len, texts.calibration)) + 2 * spec.hidden_size * sum(map(len, texts.held_out)))
    block = sum(checkpoint.matrices[module].nbytes for module in checkpoint.layout.matrices(0))
    solver = 3 * 4 * spec.intermediate_size**2 * steps.calibrates  # the Hessian and two factors
    on_cpu = device.type == "cpu"
    needs = {"memory": (states + (2 * block + solver if on_cpu else block), free_memory_bytes())}
    if device.type == "cuda":
        needs["GPU memory"] = (2 * block + solver, torch.cuda.mem_get_info(device)[0])
    for kind, (needed, free) in needs.items():
        if needed > free:
            raise NybbleError(
                f"Quantizing needs about {format_bytes(needed)} of {kind}, but {format_bytes(free)} is free.",
                "Free some, or use fewer --samples, or --samples 0." if steps.calibrates else "Free some.",
            )


def check_weights(checkpoint: Checkpoint) -> None:
    """Reads them all once: one NaN would spoil the statistics of every other layer."""
    for name, vector in checkpoint.vectors.items():
        check_range(name, vector.read())
    for name, matrix in checkpoint.matrices.items():
        for rows in row_chunks(matrix.shape):
            check_range(f"{name}.weight", matrix.read(rows).dequantize())
