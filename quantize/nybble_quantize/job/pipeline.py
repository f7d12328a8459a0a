"""The quantizer's main loop: load a layer, run the text through it, solve, write its shard, drop it."""

import logging
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from nybble_model.backends import pick_device
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export.draft_head import head_to_keep
from nybble_model.export.gguf.file import GgufExport
from nybble_model.export.gguf.pooling import describe_pooling
from nybble_model.export.gguf.vocabulary import describe_text
from nybble_model.host import peak_resident_bytes, release_freed_memory
from nybble_model.opening import AssembledModel, Content, content_of, source_of
from nybble_model.planning.sizes import SizedModel
from nybble_model.progress import reporting, stage
from nybble_model.storage.companions import companion_files, list_model_files
from nybble_model.storage.embedder_files import is_embedder, read_embedder
from nybble_model.storage.file_checks import record_files
from nybble_model.storage.folder import ModelFolder, as_hub_model
from nybble_model.storage.manifest import (
    FORMAT_VERSION,
    QUANT_METHOD,
    CostRecord,
    FileRecord,
    Manifest,
    RecipeRecord,
    SourceRecord,
    write_manifest,
)
from nybble_model.storage.model_card import read_card
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM
from nybble_model.storage.staging import staged_file, staged_folder
from nybble_model.storage.writer import ShardWriter
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.allocation.allocator import Allocator
from nybble_quantize.allocation.fit import serving_flags
from nybble_quantize.allocation.sensitivity import estimated_sensitivities, measured_sensitivities, survey_windows
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.gradients import measure_curvatures
from nybble_quantize.calibration.rotation import smaller_block_notes
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.data import corpora
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import calibration_windows
from nybble_quantize.job import preflight
from nybble_quantize.job.draft_head import head_schemes, quantize_draft_head
from nybble_quantize.job.export import write_gguf
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.journal import Journal, JournalEntry, open_journal
from nybble_quantize.job.layer_quantizer import LayerQuantizer
from nybble_quantize.job.memory import check_memory
from nybble_quantize.job.originals import remember_place
from nybble_quantize.job.own_text import OpenWriter, write_own_text
from nybble_quantize.job.progress import Progress, show_progress
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.resources import computing
from nybble_quantize.job.shards import DRAFT_HEAD, EMBEDDING, HEAD, Part, recall_shard, write_shard
from nybble_quantize.job.source import as_unquantized, rounding_notes
from nybble_quantize.job.target import check_target
from nybble_quantize.job.writer_plan import WriterPlan, check_writer_fits, plan_writer
from nybble_quantize.quality.card import GGUF_NAME
from nybble_quantize.quality.report import write_reports

log = logging.getLogger(__name__)


def quantize_model(
    source: ModelFolder,
    output: Path,
    recipe: Recipe,
    *,
    content: Content | None = None,
    rows: list[Row] | None = None,
    open_writer: OpenWriter | None = None,
    private: bool = False,
    overwrite: bool = False,
    as_gguf_file: bool = False,
    threads: int | None = None,
    quiet: bool = False,
) -> Manifest:
    """Write a checkpoint of `source` to `output`, which only its owner may read if it is `private`.

    `content` is the source's, and `rows` are the calibration text's, if the caller has read them.
    Without `open_writer`, the model writes no calibration text of its own.
    With `overwrite`, an earlier checkpoint in `output` is replaced.
    With `as_gguf_file`, `output` is the checkpoint's export, and the checkpoint is not kept.
    """
    remedy = "Free some and repeat the command, which resumes, or use fewer --samples or --seq-len."
    with reporting("Quantizing", quiet=quiet), computing(threads, remedy):
        job = _Job(source, content or content_of(source), recipe, rows, open_writer)
        if as_gguf_file:
            staging = staged_file(output, GGUF_NAME, resumable=True)
        else:
            staging = staged_folder(output, resumable=True, private=private, overwrite=overwrite)
        with staging as folder:
            with show_progress(quiet=quiet) as progress:
                manifest = job.run(folder, progress, replaced=output if overwrite else None)
            if as_gguf_file:
                write_gguf(GgufExport(Checkpoint(folder)), ModelFolder(path=folder, name=source.name), folder)
            return manifest


class _Job:
    """One run. Making it reads the texts and refuses what cannot work, before anything is written."""

    def __init__(
        self,
        source: ModelFolder,
        content: Content,
        recipe: Recipe,
        rows: list[Row] | None,
        open_writer: OpenWriter | None,
    ) -> None:
        self._started_s = time.monotonic()
        self._source = source
        self._content = content
        published = Checkpoint(source_of(source))
        self._checkpoint = as_unquantized(published, source.name, "Start from the unquantized model.")
        self._is_embedder = is_embedder(published.folder, published.config)
        if self._is_embedder:  # what could not be served is refused now
            read_embedder(published.folder, published.config, published.spec.hidden_size)
        self._recipe = recipe.resolved(self._checkpoint.spec)
        check_target(self._checkpoint, self._recipe)
        self._ops = ExactBackend(pick_device(recipe.device))
        self._allocator = Allocator(self._checkpoint, self._recipe)
        self._tokenizer = Tokenizer(Path(recipe.tokenizer or source.path))
        if recipe.target == "gguf":  # to refuse it now, and not at the export
            describe_pooling(self._checkpoint)
            describe_text(self._tokenizer, source.path, published.config, published.spec.vocab_size)
        if rows is None and self._recipe.reads_text:
            rows = corpora.read_calibration(recipe.calibration, recipe.text_column, num_tokens=recipe.num_tokens)
        self._rows = rows
        self._open_writer = open_writer
        self._writer_plan, writer_notes = self._plan_writer(recipe)
        with stage("Tokenizing the text"):
            self._texts, self._calibration_record, self._notes = preflight.read_texts(
                self._checkpoint, self._tokenizer, self._recipe, rows, self._ops.device, self._writer_plan
            )
        block_notes = smaller_block_notes(self._checkpoint.spec, self._recipe.hadamard_size)
        for note in [*rounding_notes(published.source.quantization), *writer_notes, *block_notes]:
            log.warning(note)
            self._notes.append(note)
        check_memory(self._checkpoint, self._recipe, self._texts, self._ops.device)

    def run(self, folder: Path, progress: Progress, *, replaced: Path | None) -> Manifest:
        """Fill the folder, going on from whatever an earlier run left in it.

        `replaced` is the folder that it will overwrite, whose model card may hold its owner's text.
        """
        checkpoint = self._checkpoint
        journal = open_journal(folder, run_identity(self._content, self._recipe, self._rows))
        self._keep_dense(preflight.check_weights(checkpoint))
        draft_head = head_to_keep(checkpoint)
        draft_schemes = {} if draft_head is None else head_schemes(draft_head, self._recipe)
        self._started_s -= journal.seconds
        self._add_own_text(journal, folder)
        table_inputs = None
        if journal.entries:
            log.info("Resuming after step %d.", len(journal.entries))
        else:
            table_inputs = self._allocate(journal, folder, progress)

        quantizer = LayerQuantizer(checkpoint, journal.schemes, self._recipe.steps, self._texts, self._ops)
        layers = [Part(f"layer {index}", index) for index in range(checkpoint.spec.num_layers)]
        parts = [EMBEDDING, *layers, HEAD]
        if draft_head is not None:
            parts.append(DRAFT_HEAD)
        writer = ShardWriter(folder, len(parts))
        progress.begin("Quantizing", len(parts))
        for index, part in enumerate(parts):
            is_done = index < len(journal.entries)
            model = draft_head if draft_head is not None and part is DRAFT_HEAD else checkpoint
            earlier = recall_shard(model, folder, journal.entries[index]) if is_done else None
            if part.layer is not None:
                result = quantizer.layer(checkpoint.spec.layers[part.layer], earlier)
            elif part is EMBEDDING:
                result = quantizer.embedding(table_inputs, earlier)
            elif part is DRAFT_HEAD:
                result = earlier or quantize_draft_head(model, draft_schemes, self._recipe, self._ops)
            else:
                result = quantizer.head(earlier)
            entry = write_shard(writer, model, part, result)
            del result, earlier  # the next part needs the room
            release_freed_memory()
            self._content.check_unchanged()  # before the journal vouches for the part
            if not is_done:
                self._record(journal, entry, folder)
            progress.report(part.name, entry.errors, is_typical=part.layer is not None and not is_done)

        self._note_unreached_experts(journal)
        settings = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION}
        config = checkpoint.config | {"quantization_config": settings}
        writer.finish(config, self._source.path, index_stem=NYBBLE_INDEX_STEM)
        sizes = self._allocator.paper(journal.schemes)
        manifest = self._manifest(journal, quantizer, sizes, writer.checksums, record_files(folder))
        self._content.check_unchanged()
        write_reports(folder, manifest, sizes, checkpoint, None if replaced is None else read_card(replaced))
        write_manifest(folder, manifest)
        origin = _origin_of(self._source)
        if origin is not None and self._source.revision is None:
            remember_place(self._content.digest, origin)
        return manifest

    def _plan_writer(self, asked: Recipe) -> tuple[WriterPlan | None, list[str]]:
        """How the model will write calibration text, if it will, and any note on that.

        Text that only the defaults call for is left out where the device cannot hold the whole model.
        """
        if self._open_writer is None or not self._recipe.writes_text:
            return None, []
        if self._is_embedder:
            cause = "An embedding model cannot write calibration text."
            if asked.calibration is not None:
                raise NybbleError(cause, "Give --calibration a text, or leave it out.")
            self._recipe = replace(self._recipe, calibration=corpora.BUILT_IN)
            return None, [f"{cause} So only the built-in corpus is used. Give --calibration more text."]
        device = self._ops.device
        plan = plan_writer(self._checkpoint, self._checkpoint.num_parameters, asked, on_gpu=device.type == "cuda")
        if asked.calibration is None and asked.samples is None:
            try:
                check_writer_fits(plan, device)
            except NybbleError as error:
                self._recipe = replace(self._recipe, calibration=corpora.BUILT_IN)
                return None, [f"{error.cause} So only the built-in corpus is used. Give --calibration more text."]
        return plan, []

    def _add_own_text(self, journal: Journal, folder: Path) -> None:
        """Fill in the calibration windows, if the model is to write some of their text."""
        record = self._calibration_record
        if record is None or record.own_text is None:
            return
        plan = self._writer_plan
        assert plan is not None and self._open_writer is not None and self._rows is not None
        documents = write_own_text(
            partial(self._open_writer, self._source, self._content, plan),
            self._tokenizer,
            journal,
            folder,
            num_tokens=record.own_text.num_tokens,
            context=plan.max_model_len,
        )
        rows = [*self._rows, *documents]
        windows = calibration_windows(rows, self._tokenizer, count=record.samples, length=record.seq_len)
        self._texts = replace(self._texts, calibration=windows)

    def _keep_dense(self, notes: dict[str, str]) -> None:
        """Leave these matrices as they are, as an override would."""
        if not notes:
            return
        overrides = (*self._recipe.overrides, *(f"{module}=dense" for module in notes))
        self._allocator = Allocator(self._checkpoint, replace(self._recipe, overrides=overrides))
        self._notes += notes.values()
        for note in notes.values():
            log.warning(note)

    def _allocate(self, journal: Journal, folder: Path, progress: Progress) -> InputStatistics | None:
        """Fill in the journal's schemes and sensitivities. Returns what was measured of the embedding, if anything."""
        checkpoint = self._checkpoint
        reference = self._allocator.reference
        table_inputs = None
        if self._recipe.allocation == "measured":
            progress.begin("Measuring sensitivities", 2 * checkpoint.spec.num_layers)
            windows = survey_windows(self._texts.calibration)
            curvatures = measure_curvatures(checkpoint, windows, self._ops, folder, progress.tick)
            sensitivities, table_inputs = measured_sensitivities(checkpoint, curvatures, reference, self._recipe.steps)
        else:
            sensitivities = estimated_sensitivities(checkpoint, reference, self._recipe.steps)
        # A matrix that must stay dense may overflow at 4 bits, and then has none.
        finite = {name: value for name, value in sensitivities.items() if math.isfinite(value)}
        journal.sensitivities = {name: float(f"{value:.3g}") for name, value in finite.items()}
        if self._recipe.allocation == "uniform":
            journal.schemes = self._allocator.uniform()
        else:
            with stage("Choosing each matrix's format"):
                journal.schemes = self._allocator.allocated(journal.sensitivities)
        return table_inputs

    def _record(self, journal: Journal, entry: JournalEntry, folder: Path) -> None:
        journal.entries.append(entry)
        journal.seconds = time.monotonic() - self._started_s
        journal.peak_memory_bytes = max(journal.peak_memory_bytes, peak_resident_bytes())
        journal.save(folder)
        for note in entry.notes:
            log.warning(note)

    def _note_unreached_experts(self, journal: Journal) -> None:
        num_unreached = sum(entry.num_unreached_experts for entry in journal.entries)
        if not num_unreached:
            return
        num_experts = sum(
            site.num_experts for site in self._checkpoint.spec.sites() if site.is_routed and site.writes_residual
        )
        note = (
            f"No calibration token went to {num_unreached} of the {num_experts} experts. They were fitted to "
            "their layers' pooled statistics. More --samples, or more varied text, would reach more."
        )
        log.warning(note)
        self._notes.append(note)

    def _manifest(
        self,
        journal: Journal,
        quantizer: LayerQuantizer,
        sizes: SizedModel,
        checksums: dict[str, str],
        files: dict[str, FileRecord],
    ) -> Manifest:
        recipe = self._recipe
        evidence, probe = quantizer.evidence()
        return Manifest(
            format_version=FORMAT_VERSION,
            source=_source_record(self._source, self._content),
            recipe=RecipeRecord(
                method=recipe.method,
                bits=recipe.bits,
                group_size=recipe.group_size,
                hadamard_size=recipe.hadamard_size,
                search_paths=recipe.num_search_paths,
                allocation=recipe.allocation,
                overrides=list(recipe.overrides),
                target=recipe.target,
                fit=recipe.fit.devices if recipe.fit else None,
                serve_flags=serving_flags(sizes, recipe.fit) if recipe.fit else None,
                calibration=self._calibration_record,
            ),
            cost=CostRecord(
                seconds=round(time.monotonic() - self._started_s, 1),
                peak_memory_bytes=max(journal.peak_memory_bytes, peak_resident_bytes()),
                errors={name: error for entry in journal.entries for name, error in entry.errors.items()},
                notes=self._notes + [note for entry in journal.entries for note in entry.notes],
            ),
            sensitivities=journal.sensitivities,
            sensitivity_kind="measured" if recipe.allocation == "measured" else "estimated",
            evidence=evidence,
            probe=probe,
            layers={name: record for entry in journal.entries for name, record in entry.layers.items()},
            checksums=checksums,
            files=files,
            copied_files=companion_files(list_model_files(self._source.path)),
        )


def _origin_of(source: ModelFolder) -> Path | None:
    """The folder in which the source can be found again. A model that was changed in memory has none."""
    return source.origin if isinstance(source, AssembledModel) else source.path


def _source_record(source: ModelFolder, content: Content) -> SourceRecord:
    """What a checkpoint says of its source. It names no path of this machine."""
    name = source.name if source.revision or isinstance(source, AssembledModel) else source.path.name
    origin = _origin_of(source)
    if origin is None:
        return SourceRecord(model=name, revision=source.revision, digest=None, in_memory=True)
    snapshot = as_hub_model(origin)
    if snapshot is not None:
        return SourceRecord(model=snapshot.name, revision=snapshot.revision, digest=content.digest)
    return SourceRecord(model=name, revision=source.revision, digest=content.digest)
