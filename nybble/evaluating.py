"""`evaluate`, which measures what a model has lost. It imports torch only when called."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nybble_model.architecture.overrides import Overrides
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_path
from nybble_model.opening import open_model, open_tokenizer
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.folder import ModelFolder
from nybble_model.storage.hub import resolve_model
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.scored_text import ScoredText
from nybble_server.config import ModelConfig

if TYPE_CHECKING:
    from nybble_quantize.job.evaluation import Serving
    from nybble_quantize.job.scored_models import CalledModel, ScoredModel

log = logging.getLogger(__name__)

OUT_OF_MEMORY_REMEDY = "Free some, or use a shorter --seq-len."


def _parse_windows(value: int | str) -> int | str:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _check_windows(flag: str, value: int | str) -> None:
    if value != "all" and (isinstance(value, str) or value < 1):
        raise NybbleError(f"{flag} cannot be {value!r}.", "Use a whole number, 1 or more, or all.")


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoringConfig:
    """What is scored of the text, and in what precision."""

    text_column: str | None = setting(None, "The column or field that holds the text, if it has no usual name.")
    windows: int | str = setting(
        16,
        "How many to score, from the start of the text, or all.",
        convert=_parse_windows,
        check=_check_windows,
        metavar="N|all",
    )
    as_served: bool = setting(False, "Score with the server's kernels and rounded activations, not in float32.")

    def __post_init__(self) -> None:
        check_settings(self)

    def read_text(self, text: corpora.Text | None, column: str | None, seq_len: int | None) -> ScoredText:
        """As much of `text`, or of the built-in held-out text, as will be scored."""
        num_windows = None if isinstance(self.windows, str) else self.windows
        with stage("Reading the text"):
            return ScoredText.read(text, column, num_windows=num_windows, seq_len=seq_len)

    def serving(self) -> "Serving | None":
        """What runs a checkpoint as it is served, if that is asked for."""
        if not self.as_served:
            return None
        from nybble.as_served import ServedPredictor

        return ServedPredictor


EVALUATE_SETTINGS = [
    *settings_of(ScoringConfig),
    *settings_of(Recipe, "seq_len"),
    *settings_of(ComputeConfig, "device", "threads"),
    *settings_of(ModelConfig, "revision", "hf_overrides"),
]


@with_keywords(*EVALUATE_SETTINGS)
def evaluate(
    model: Any,
    text: corpora.Text | None = None,
    *,
    against: Any = None,
    tokenizer: Any = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Measure KL divergence, top-1 agreement and perplexity on the start of `text`, or of the built-in held-out text.

    With no original, given or found, only the perplexity is known and the other figures are None.

    model: A folder, a GGUF file, a Hub id or a loaded causal language model.
    text: A path, a `dataset:` name, a datasets.Dataset, or an iterable of strings, conversations or token ids.
    against: The original, in any form that `model` may have. Default: the source that nybble recorded.
    tokenizer: A loaded one, a folder or a Hub id. Default: the original's, or else the model's.
    """
    config = build_config(ScoringConfig, settings)
    if text is None and settings["text_column"] is not None:
        raise NybbleError("--text-column names a column of --text.", "Give that too, or leave it out.")
    overrides = settings["hf_overrides"]
    with reporting("Evaluating", quiet=not progress), ExitStack() as stack:
        tokenizer_folder = None if tokenizer is None else stack.enter_context(open_tokenizer(tokenizer))
        scored_text = config.read_text(text, settings["text_column"], settings["seq_len"])
        found_original = None if against is None else _find(against, "against", None, overrides)
        found = _find(model, "model", settings["revision"], overrides)
        with stage("Importing torch"):
            from nybble_model.backends import pick_device
            from nybble_quantize.calibration.backends import ExactBackend
            from nybble_quantize.job import evaluation
            from nybble_quantize.job.resources import computing

        stack.enter_context(computing(settings["threads"], OUT_OF_MEMORY_REMEDY))
        ops = ExactBackend(pick_device(settings["device"]))
        tokenizer_folder = tokenizer_folder or _default_tokenizer(found, found_original)
        candidate = _open(found, tokenizer_folder, overrides, stack, as_served=config.as_served)
        text_tokenizer = Tokenizer(tokenizer_folder)
        original: ScoredModel | None
        if found_original is None:
            original = evaluation.recorded_original(candidate, text_tokenizer, ops, overrides)
        elif found_original == found:
            original = candidate
        else:
            original = _open(found_original, tokenizer_folder, overrides, stack, as_served=False)
            evaluation.check_original(candidate, original, text_tokenizer)
        return evaluation.evaluate_model(candidate, original, scored_text, text_tokenizer, ops, config.serving())


def _find(model: Any, argument: str, revision: str | None, overrides: Overrides | None) -> "ModelFolder | CalledModel":
    """A model's folder, downloaded if need be, or else a loaded model whose kind has been checked."""
    if isinstance(model, str | os.PathLike):
        return resolve_model(check_path(argument, model), revision, overrides=overrides, takes_gguf=True)
    from nybble_quantize.job.scored_models import CalledModel

    loaded = CalledModel(model, argument)
    if revision is not None:
        raise NybbleError(f"revision applies to a Hub id, but {argument} is a loaded model.", "Leave it out.")
    return loaded


def _default_tokenizer(found: "ModelFolder | CalledModel", original: "ModelFolder | CalledModel | None") -> Path:
    for model in (original, found):
        if isinstance(model, ModelFolder):
            return model.path
    cause = "model is a loaded model, so it needs its tokenizer."
    raise NybbleError(cause, "Pass tokenizer=AutoTokenizer.from_pretrained(...).")


def _open(
    found: "ModelFolder | CalledModel",
    tokenizer: Path,
    overrides: Overrides | None,
    stack: ExitStack,
    *,
    as_served: bool,
) -> "ScoredModel":
    """A loaded model's weights are read if they can be, so that it gets the same figures as its folder."""
    from nybble_quantize.job.scored_models import ReadModel

    if isinstance(found, ModelFolder):
        return ReadModel(found, overrides)
    reason = f"{found.argument} has quantized, replaced or hooked modules."
    if found.is_stock:
        try:
            opening = open_model(found.model, tokenizer, overrides=overrides, argument=found.argument)
            return ReadModel(stack.enter_context(opening), overrides)
        except NybbleError as error:  # such as for a family that nybble does not have
            reason = error.cause
    if as_served or overrides:
        keyword = "as_served" if as_served else "hf_overrides"
        cause = f"{keyword} needs a model whose weights nybble can read. {reason}"
        raise NybbleError(cause, "Leave it out, or save the model and give its folder.")
    log.info("%s It is scored through its own forward pass.", reason)
    return found
