"""`compare`, which quantizes a model in several ways and scores them alike. It imports torch only when called."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble.comparison import plan
from nybble.comparison.folder import ComparisonFolder
from nybble.comparison.table import Comparison
from nybble.evaluating import OUT_OF_MEMORY_REMEDY, ScoringConfig
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_path
from nybble_model.opening import open_model
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, setting, settings_of, with_keywords
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import Allocation, Recipe
from nybble_server.config import ModelConfig

USUAL_OUTPUT = "nybble-comparison"


@dataclass(frozen=True, slots=True, kw_only=True)
class CompareConfig:
    """The settings of `compare` that `quantize` and `evaluate` lack, or read otherwise."""

    allocation: Allocation | None = setting(
        None, "Of every row. Default: uniform, or weights if a width is fractional. auto: each method's own."
    )
    calibration_column: str | None = setting(None, "The calibration text's column. Default: as --text-column.")


_RECIPE_SETTINGS = settings_of(Recipe, "group_size", "hadamard_size", "search_paths", "overrides", "target", "samples")
COMPARE_SETTINGS = [
    *settings_of(CompareConfig),
    *_RECIPE_SETTINGS,
    *settings_of(Recipe, "seq_len"),
    *settings_of(ScoringConfig),
    *settings_of(ComputeConfig, "device", "threads"),
    *settings_of(ModelConfig, "revision"),
]


@with_keywords(*COMPARE_SETTINGS)
def compare(
    model: Any,
    output: str | Path = USUAL_OUTPUT,
    *,
    methods: str | Iterable[str] | Mapping[str, Mapping[str, Any]] | None = None,
    bits: float | str | Iterable[float] | None = None,
    checkpoints: Iterable[str | Path] | Mapping[str, str | Path] | None = None,
    calibration: corpora.Text | None = None,
    text: corpora.Text | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Quantize with each method at each width, score all the results on the same tokens, and return the table.

    model: The original: a folder, a Hub id, or a loaded transformers model.
    output: The folder for the checkpoints, the table and the plot. What it already holds is not measured again.
    methods: Default: gptq, hqq and auto. Or a dict from a name to keywords of `quantize`.
    bits: The widths. Default: 4.
    checkpoints: Folders or Hub ids that join as rows, or a dict of them by name. Given alone, nothing is quantized.
    calibration: The text to calibrate on, in any form that `quantize` takes, and with the same default.
    text: The text to score on, from the same sources. Default: the built-in held-out text.
    tokenizer: A loaded one, a folder or a Hub id. A loaded model needs one.
    """
    folder = ComparisonFolder(Path(check_path("output", output)))
    scoring = build_config(ScoringConfig, settings)
    existing = plan.parse_checkpoints(checkpoints)
    text_column, calibration_column = _choose_columns(text, calibration, settings)
    pairs = []
    if methods is not None or bits is not None or not existing:
        widths = plan.parse_bits(plan.USUAL_BITS if bits is None else bits)
        shared = {each.name: settings[each.name] for each in _RECIPE_SETTINGS} | {
            "allocation": settings["allocation"] or plan.common_allocation(widths),
            "calibration": corpora.calibration_name(calibration),
            "text_column": calibration_column,
            "seq_len": settings["seq_len"],
            "device": settings["device"],
        }
        pairs = plan.plan_pairs(plan.parse_methods(plan.USUAL_METHODS if methods is None else methods), widths, shared)
    _check_all_used(pairs, existing, calibration, settings)

    with reporting("Comparing", quiet=not progress):
        if calibration is text and isinstance(text, Iterator):
            raise NybbleError("calibration and text are one iterator, which can be read only once.", "Give two.")
        calibration_rows = _read_calibration(pairs, calibration, calibration_column)
        scored_text = scoring.read_text(text, text_column, settings["seq_len"])
        with open_model(model, tokenizer, revision=settings["revision"], on_disk=True) as source:
            with stage("Importing torch"):
                from nybble.comparison.runner import ComparisonRunner
                from nybble_quantize.job.resources import computing
            with computing(settings["threads"], OUT_OF_MEMORY_REMEDY):
                device = settings["device"]
                runner = ComparisonRunner(source, folder, calibration_rows, scored_text, device, scoring.serving())
                return runner.run(pairs, existing)


def _choose_columns(
    text: corpora.Text | None, calibration: corpora.Text | None, settings: Mapping[str, Any]
) -> tuple[str | None, str | None]:
    """The columns of the scored text and of the calibration text. --text-column is for each one that has columns."""
    column = settings["text_column"]
    text_column = column if _may_have_columns(text) else None
    calibration_column = settings["calibration_column"]
    if calibration_column is None and _may_have_columns(calibration):
        calibration_column = column
    if column not in (None, text_column, calibration_column):
        raise NybbleError("--text-column is given, but no --text or --calibration has columns.", "Leave it out.")
    if calibration is None and calibration_column is not None:
        raise NybbleError("--calibration-column names a column of --calibration.", "Give that too, or leave it out.")
    return text_column, calibration_column


def _may_have_columns(source: corpora.Text | None) -> bool:
    if isinstance(source, str | os.PathLike):
        return not corpora.is_plain_text(os.fsdecode(source))
    if isinstance(source, Sequence):
        return bool(source) and isinstance(source[0], Mapping)
    return source is not None


def _check_all_used(
    pairs: list[plan.Pair], existing: Mapping[str, str], calibration: corpora.Text | None, settings: Mapping[str, Any]
) -> None:
    """Refuse a setting that no row would use, and a name that two rows would have."""
    if (calibration is not None or settings["samples"]) and not any(pair.recipe.reads_text for pair in pairs):
        remedy = "Leave out --calibration and --samples, or add a method that calibrates: auto, gptq or awq."
        raise NybbleError("No row uses calibration text.", remedy)
    if settings["hadamard_size"] and not any(pair.recipe.steps.rotate for pair in pairs):
        raise NybbleError("No row has a Hadamard rotation.", "Leave out --hadamard-size, or add auto or higgs.")
    if settings["search_paths"] and not any(pair.recipe.num_search_paths for pair in pairs):
        raise NybbleError("No row has trellis codes.", "Leave out --search-paths, or add the method trellis.")
    for each in (*_RECIPE_SETTINGS, *settings_of(CompareConfig, "allocation")):
        if not pairs and settings[each.name] != each.default:
            raise NybbleError(f"{each.flag} is given, but nothing is quantized.", "Add --methods, or leave it out.")
    for pair in pairs:
        if pair.name in existing:
            remedy = "Rename the checkpoint's folder, or in Python give checkpoints as a dict by name."
            raise NybbleError(f"Two rows would have the name {pair.name}.", remedy)


def _read_calibration(
    pairs: list[plan.Pair], calibration: corpora.Text | None, column: str | None
) -> list[corpora.Row]:
    """The rows of the calibration text, read once for all the pairs."""
    needed_tokens = [pair.recipe.num_tokens for pair in pairs if pair.recipe.reads_text]
    if not needed_tokens:
        return []
    with stage("Reading the calibration text"):
        return corpora.read_calibration(calibration, column, num_tokens=max(needed_tokens))
