"""The quantizer's main loop: load a block, run the text through it, solve, write its shard, drop it."""

import logging
import time
from pathlib import Path

from torch import Tensor

from nybble_kernels.weights import DenseWeight
from nybble_model.backends import pick_device
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.nybble import restore_packed, store_packed
from nybble_model.host import peak_resident_bytes, release_freed_memory
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.manifest import (
    FORMAT_VERSION,
    QUANT_METHOD,
    Cost,
    Manifest,
    RecipeRecord,
    Source,
    write_manifest,
)
from nybble_model.storage.writer import ShardWriter, staged_folder
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.allocation.allocator import Allocator
from nybble_quantize.allocation.fit import serving_flags
from nybble_quantize.allocation.sensitivity import guessed_sensitivities, measured_sensitivities
from nybble_quantize.calibration.gradients import measure_curvatures
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.calibration.stream import StreamOps
from nybble_quantize.data.corpora import Row
from nybble_quantize.job import preflight
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.journal import JOURNAL, Entry, Journal, open_journal, read_shard
from nybble_quantize.job.layer_quantizer import Outcome, Run, Texts
from nybble_quantize.job.progress import Progress, show_progress
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.resources import computing
from nybble_quantize.quality.report import write_reports

log = logging.getLogger(__name__)

_SURVEY_TOKENS = 4096  # of the calibration text, for the backward pass


def quantize_model(
    source: ModelFolder,
    output: Path,
    recipe: Recipe,
    *,
    rows: list[Row] | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> Manifest:
    """`rows` are those of the recipe's calibration text, if the caller has already read them."""
    with computing(threads, "Free some and repeat the command, which resumes, or use fewer --samples or --seq-len."):
        return _quantize(source, output, recipe, rows, quiet)


def _quantize(source: ModelFolder, output: Path, recipe: Recipe, rows: list[Row] | None, quiet: bool) -> Manifest:
    started = time.monotonic()
    checkpoint = Checkpoint(source.path)
    if checkpoint.format != "dense":
        raise NybbleError(f"{source.name} is already quantized.", "Start from the unquantized model.")
    recipe = recipe.resolved(checkpoint.spec)
    ops, sizing = StreamOps(pick_device(recipe.device)), Allocator(checkpoint, recipe)
    tokenizer = Tokenizer(Path(recipe.tokenizer or source.path))
    texts, calibration, notes = preflight.read_texts(checkpoint, tokenizer, recipe, rows, ops.device)
    preflight.check_memory(checkpoint, recipe, texts, ops.device)

    with staged_folder(output, journal=JOURNAL) as folder, show_progress(quiet=quiet) as progress:
        preflight.check_weights(checkpoint)
        journal = open_journal(folder, run_identity(source, recipe, texts))
        started -= journal.seconds
        table_inputs = None
        if journal.entries:
            log.info("Resuming after step %d.", len(journal.entries))
        else:
            table_inputs = _plan(journal, checkpoint, recipe, sizing, texts, ops, folder, progress)
        run = Run(checkpoint, journal.schemes, recipe.steps, texts, ops)
        parts = ["embedding", *range(checkpoint.spec.num_layers), "head"]
        writer = ShardWriter(folder, len(parts))
        progress.begin("Quantizing", len(parts))

        for step, part in enumerate(parts):
            replayed = step < len(journal.entries)
            outcome = _recall(checkpoint, folder, journal.entries[step]) if replayed else Outcome()
            if isinstance(part, int):
                run.block(outcome, part)
            elif part == "embedding":
                run.embedding(outcome, table_inputs)
            else:
                run.head(outcome)
            entry = _write(writer, checkpoint, part, outcome)
            release_freed_memory()
            if not replayed:
                journal.entries.append(entry)
                journal.seconds = time.monotonic() - started
                journal.peak_memory_bytes = max(journal.peak_memory_bytes, peak_resident_bytes())
                journal.save(folder)
                for note in entry.notes:
                    log.warning(note)
            name = f"block {part}" if isinstance(part, int) else part
            progress.report(name, entry.errors, is_typical=isinstance(part, int) and not replayed)

        settings = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION}
        writer.finish(checkpoint.config | {"quantization_config": settings}, source.path)
        evidence, probe = run.evidence()
        sizes = sizing.paper(journal.schemes)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            source=Source(model=source.name if source.revision else str(source.path), revision=source.revision),
            recipe=RecipeRecord(
                method=recipe.method,
                bits=recipe.bits,
                group_size=recipe.group_size,
                allocation=recipe.allocation,
                overrides=list(recipe.overrides),
                target=recipe.target,
                fit=recipe.fit.devices if recipe.fit else None,
                serve_flags=serving_flags(sizes, recipe.fit) if recipe.fit else None,
                calibration=calibration,
            ),
            cost=Cost(
                seconds=round(time.monotonic() - started, 1),
                peak_memory_bytes=max(journal.peak_memory_bytes, peak_resident_bytes()),
                errors={name: error for entry in journal.entries for name, error in entry.errors.items()},
                notes=notes + [note for entry in journal.entries for note in entry.notes],
            ),
            sensitivities=journal.sensitivities,
            evidence=evidence,
            probe=probe,
            layers={name: layer for entry in journal.entries for name, layer in entry.layers.items()},
            checksums=writer.checksums,
        )
        write_reports(folder, manifest, sizes, checkpoint)
        write_manifest(folder, manifest)
    return manifest


def _plan(
    journal: Journal,
    checkpoint: Checkpoint,
    recipe: Recipe,
    sizing: Allocator,
    texts: Texts,
    ops: StreamOps,
    folder: Path,
    progress: Progress,
) -> InputStatistics | None:
    """Fill in the journal's schemes and sensitivities. Returns what was measured of the embedding, if anything."""
    table_inputs = None
    if recipe.allocation == "measured":
        windows = texts.calibration
        count = max(1, _SURVEY_TOKENS // len(windows[0]))
        progress.begin("Measuring sensitivities", 2 * checkpoint.spec.num_layers)
        curvatures = measure_curvatures(
            checkpoint, windows[:: max(1, len(windows) // count)][:count], ops, folder, progress.tick
        )
        sensitivities, table_inputs = measured_sensitivities(checkpoint, curvatures, sizing.reference, recipe.steps)
    else:
        sensitivities = guessed_sensitivities(checkpoint, sizing.reference, recipe.steps)
    journal.sensitivities = {name: float(f"{value:.3g}") for name, value in sensitivities.items()}
    journal.schemes = sizing.uniform() if recipe.allocation == "uniform" else sizing.allocated(journal.sensitivities)
    return table_inputs


def _write(writer: ShardWriter, checkpoint: Checkpoint, part: int | str, outcome: Outcome) -> Entry:
    layout, entry = checkpoint.layout, Entry(errors=outcome.errors, notes=outcome.notes)
    vectors = () if part == "embedding" else layout.vectors(part if isinstance(part, int) else None)
    tensors: dict[str, Tensor] = {name: checkpoint.vectors[name].read() for name in vectors}
    matrices = dict(outcome.matrices)
    if part == "embedding" and (positions := layout.names.position_embedding):
        matrices[positions] = InMemoryWeight(checkpoint.matrices[positions].read())
    for module, matrix in matrices.items():
        if isinstance(matrix.weight, DenseWeight):
            tensors |= dense_tensors(layout, module, matrix.weight.values)
        else:
            entry.layers[module], packed = store_packed(module, matrix.weight, matrix.transform)
            tensors |= packed
    entry.shard = writer.write(tensors)
    entry.checksums = {name: writer.checksums[name] for name in tensors}
    return entry


def _recall(checkpoint: Checkpoint, folder: Path, entry: Entry) -> Outcome:
    tensors, outcome = read_shard(folder, entry), Outcome(errors=entry.errors)
    for module in entry.errors:
        matrix, layer = checkpoint.matrices[module], entry.layers.get(module)
        outcome.matrices[module] = (
            restore_packed(module, layer, tensors, matrix.shape[1]) if layer else InMemoryWeight(matrix.read())
        )
    return outcome
