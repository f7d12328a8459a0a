"""Fills in a comparison's rows, and measures only what its folder does not already hold."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nybble.comparison import preflight
from nybble.comparison.folder import ComparisonFolder, Facts
from nybble.comparison.measurements import Cost, Speed, device_name, measure_cost, measure_speed
from nybble.comparison.overlap import warn_if_scored_on_calibration
from nybble.comparison.plan import Pair, RowFaults
from nybble.comparison.row_process import RowProcess
from nybble.comparison.table import Comparison, ComparisonRow, Conditions
from nybble.display.tables import printable
from nybble_model.backends import pick_device
from nybble_model.compute import Device
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import release_freed_memory
from nybble_model.progress import say, tracked
from nybble_model.storage.content import ModelContent
from nybble_model.storage.digests import text_digest
from nybble_model.storage.folder import ModelFolder
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.data.corpora import Row
from nybble_quantize.job.evaluation import Serving, choose_predictor
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.provenance import recorded_origin
from nybble_quantize.job.scored_models import ReadModel
from nybble_quantize.job.scored_text import ScoredText
from nybble_quantize.job.source import as_unquantized
from nybble_quantize.quality.predictors import Predictor, score_model
from nybble_quantize.quality.scoring import Scores
from nybble_quantize.quality.summary_lines import format_kl

log = logging.getLogger(__name__)


class ComparisonRunner:
    """One run of `compare`, on as many threads as torch has when it is made."""

    def __init__(
        self,
        source: ModelFolder,
        folder: ComparisonFolder,
        calibration: list[Row],
        text: ScoredText,
        device: Device,
        serving: Serving | None,
    ) -> None:
        self._folder = folder
        self._calibration = calibration
        self._text_name = text.name
        self._serving = serving
        self._ops = ExactBackend(pick_device(device))
        self._original = ReadModel(source)
        self._tokenizer = Tokenizer(source.path)
        self._windows = text.windows(self._tokenizer, [self._original])
        self._threads = torch.get_num_threads()
        self._device_name = device_name(self._ops.device)
        self._warnings: set[str] = set()

    def run(self, pairs: list[Pair], checkpoints: Mapping[str, str]) -> Comparison:
        """Check all the rows, measure them in order, and write the table and the plot."""
        existing = self._check(pairs, checkpoints)
        subjects: dict[str, Pair | ReadModel] = {pair.name: pair for pair in pairs}
        subjects |= existing
        rows = []
        with self._folder.claimed() as scratch:
            reference = self._original.predictor(self._ops, cache=scratch)
            for name, subject in tracked("Measuring rows", subjects.items()):
                try:
                    rows.append(self._measure(name, subject, reference))
                except NybbleError as error:
                    kept = f"The finished rows are kept in {self._folder.path}."
                    raise NybbleError(f"{printable(name)}: {error.cause}", f"{error.remedy} {kept}") from None
                row = rows[-1]
                say(f"{printable(name)}: {format_bytes(row['size_bytes'])}, KL divergence {format_kl(row['kl'])}")
            comparison = Comparison(rows, self._conditions(pairs))
            comparison.to_csv(self._folder.csv)
            comparison.to_json(self._folder.json)
            comparison.plot(self._folder.plot)
        return comparison

    def _check(self, pairs: list[Pair], checkpoints: Mapping[str, str]) -> dict[str, ReadModel]:
        """Raise NybbleError unless every row can work. Returns the existing checkpoints, opened."""
        remedy = "Name the unquantized model, and add this one as a row with --checkpoint."
        source = as_unquantized(self._original.checkpoint, self._original.opened.name, remedy)
        faults = RowFaults()
        unmade = []
        for pair in pairs:
            try:
                if self._recall_cost(pair) is None:
                    unmade.append(pair)
            except NybbleError as error:
                faults.add(pair.name, error)
        preflight.check_pairs(unmade, source, self._tokenizer, self._calibration, self._ops.device, faults)
        seq_len = len(self._windows[0])
        existing = preflight.open_checkpoints(checkpoints, self._original, self._tokenizer, seq_len, self._ops, faults)
        faults.raise_if_any()
        warn_if_scored_on_calibration(pairs, source, self._tokenizer, self._calibration, self._windows)
        return existing

    def _measure(self, name: str, subject: Pair | ReadModel, reference: Predictor) -> ComparisonRow:
        cost = None  # that which another checkpoint records was measured under other conditions
        with RowProcess(self._warn_once) as process:
            if isinstance(subject, Pair):
                cost = self._recall_cost(subject) or self._quantize(subject, process)
                model = ReadModel(ModelFolder(path=self._checkpoint_of(subject), name=name))
            else:
                model = subject
            speed = self._speed(name, model, process)
        scores = self._scores(model, reference)

        checkpoint = model.checkpoint
        origin = recorded_origin(checkpoint)
        recipe = origin.recipe if origin else None
        method = recipe.method if recipe else checkpoint.format
        return ComparisonRow(
            name=name,
            method=subject.method_name if isinstance(subject, Pair) else method,
            bits=recipe.bits if recipe else None,
            allocation=recipe.allocation if recipe else None,
            bits_per_weight=8 * checkpoint.nbytes / self._original.checkpoint.num_parameters,
            size_bytes=checkpoint.nbytes,
            kl=scores.kl,
            kl_stderr=scores.kl_stderr,
            top1=scores.top1,
            perplexity=scores.perplexity,
            original_perplexity=scores.original_perplexity,
            num_tokens=scores.num_tokens,
            quantize_seconds=cost.seconds if cost else None,
            peak_memory_bytes=cost.peak_memory_bytes if cost else None,
            peak_gpu_memory_bytes=cost.peak_gpu_memory_bytes if cost else None,
            decode_tokens_per_s=speed.tokens_per_s if speed else None,
            checkpoint=model.opened.name if model.opened.revision else str(model.opened.path),
        )

    def _recall_cost(self, pair: Pair) -> Cost | None:
        """The cost of the pair's checkpoint, if an earlier run made it and it is still there."""
        cost = self._folder.recall(Cost, self._recipe_facts(pair))
        path = self._checkpoint_of(pair)
        if cost is None or not path.exists():
            return None
        remedy = "Delete or move that folder, and it is made again."
        try:
            digest = ModelContent(path).digest
        except NybbleError as error:
            raise NybbleError(f"{path} is damaged. {error.cause}", remedy) from None
        if digest != cost.digest:
            raise NybbleError(f"{path} has changed since compare made it.", remedy)
        return cost

    def _quantize(self, pair: Pair, process: RowProcess) -> Cost:
        source = self._original.opened
        path = self._checkpoint_of(pair)
        cost = process.call(measure_cost, source, path, pair.recipe, self._rows_of(pair), self._threads)
        self._original.check_unchanged()
        self._folder.remember(cost, self._recipe_facts(pair))
        return cost

    def _speed(self, name: str, model: ReadModel, process: RowProcess) -> Speed | None:
        """None if the model cannot be served here. It can still be scored, a layer at a time."""
        facts = {**self._model_facts(model), "threads": self._threads}
        speed = self._folder.recall(Speed, facts)
        if speed is not None:
            return speed
        folders = model.opened.path, self._original.opened.path
        try:
            speed = process.call(measure_speed, *folders, model.context, self._ops.device.type, self._threads)
        except NybbleError as error:
            log.warning("The decoding speed of %s is not measured. %s", printable(name), error.cause)
            return None
        model.check_unchanged()
        self._folder.remember(speed, facts)
        return speed

    def _scores(self, model: ReadModel, reference: Predictor) -> Scores:
        facts = {
            **self._model_facts(model),
            "original": self._original.content.digest,
            "tokens": text_digest(repr(self._windows)),
            "as served": self._serving is not None,
        }
        scores = self._folder.recall(Scores, facts)
        if scores is not None:
            return scores
        predictor = choose_predictor(model, self._ops, self._serving)
        scores = score_model(self._windows, reference, predictor, self._ops.device)
        model.check_unchanged()
        self._original.check_unchanged()
        self._folder.remember(scores, facts)
        del predictor
        release_freed_memory()  # for the next row's process
        torch.cuda.empty_cache()
        return scores

    def _rows_of(self, pair: Pair) -> list[Row] | None:
        return self._calibration if pair.recipe.reads_text else None

    def _checkpoint_of(self, pair: Pair) -> Path:
        return self._folder.checkpoint(pair.recipe, self._recipe_facts(pair))

    def _recipe_facts(self, pair: Pair) -> Facts:
        """All that decides a checkpoint's bytes, and what making it costs."""
        recipe = pair.recipe.resolved(self._original.checkpoint.spec)
        identity: dict[str, Any] = run_identity(self._original.content, recipe, self._rows_of(pair))
        return identity | {"evidence": recipe.measures_loss, "device": self._device_name, "threads": self._threads}

    def _model_facts(self, model: ReadModel) -> Facts:
        return {"weights": model.content.digest, "files": model.content.settings_digests, "device": self._device_name}

    def _conditions(self, pairs: list[Pair]) -> Conditions:
        recipes = [pair.recipe.resolved(self._original.checkpoint.spec) for pair in pairs if pair.recipe.reads_text]
        return Conditions(
            model=self._original.opened.name,
            original_bytes=self._original.checkpoint.nbytes,
            calibration=max(recipes, key=lambda recipe: recipe.num_tokens).text_name if recipes else None,
            text=self._text_name,
            num_windows=len(self._windows),
            seq_len=len(self._windows[0]),
            as_served=self._serving is not None,
            device=self._device_name,
            threads=self._threads,
        )

    def _warn_once(self, message: str) -> None:
        """Every row would repeat a warning about the text or the model."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)
