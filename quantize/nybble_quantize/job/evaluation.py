"""Measures any model against its original, on the start of a text."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from nybble_model.architecture.overrides import Overrides
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.storage.folder import ModelFolder
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.job.kinship import are_tokenizers_alike, has_recorded_perplexity, has_tokenizer
from nybble_quantize.job.originals import find_original
from nybble_quantize.job.provenance import recorded_origin
from nybble_quantize.job.scored_models import ReadModel, ScoredModel
from nybble_quantize.job.scored_text import ScoredText
from nybble_quantize.quality.predictors import Predictor, score_model

log = logging.getLogger(__name__)

# Makes the predictor that runs a checkpoint as a server would. It is passed in, as the quantizer imports no server.
Serving = Callable[[Checkpoint, torch.device], Predictor]


def evaluate_model(
    candidate: ScoredModel,
    original: ScoredModel | None,
    text: ScoredText,
    tokenizer: Tokenizer,
    ops: ExactBackend,
    serving: Serving | None,
) -> dict[str, Any]:
    """The fields of `Scores`, the text's name and the candidate's type of activations.

    Without an original, the figures that need it are None.
    """
    models = [candidate] if original is None else [original, candidate]
    windows = text.windows(tokenizer, models)

    predictor = choose_predictor(candidate, ops, serving)
    is_own_reference = original is candidate and serving is None
    reference = predictor if original is None or is_own_reference else original.predictor(ops)
    scores = score_model(windows, reference, predictor, ops.device)
    for model in models:
        model.check_unchanged()

    figures = {"text": text.name, **msgspec.structs.asdict(scores), "activations": predictor.activations}
    if original is None:
        figures.update(kl=None, kl_stderr=None, top1=None, original_perplexity=None)
    return figures


def choose_predictor(model: ScoredModel, ops: ExactBackend, serving: Serving | None) -> Predictor:
    """The model as it is served, or else in its own way."""
    if serving is None:
        return model.predictor(ops)
    assert isinstance(model, ReadModel)
    with stage("Loading the model as it is served"):
        return serving(model.checkpoint, ops.device)


def recorded_original(
    candidate: ScoredModel, tokenizer: Tokenizer, ops: ExactBackend, overrides: Overrides | None
) -> ReadModel | None:
    """The model that a nybble checkpoint or its export was made from, if it is still to be had."""
    if not isinstance(candidate, ReadModel):
        return None
    origin = recorded_origin(candidate.checkpoint)
    if origin is None:
        return None
    try:
        folder, content = find_original(candidate.checkpoint.folder, origin.source)
        original = ReadModel(ModelFolder(path=folder, name=origin.source.model), content=content)
        is_identified = origin.source.digest is not None or origin.source.revision is not None
        if not is_identified and not has_recorded_perplexity(original, origin, tokenizer, ops):
            cause = f"The model in {folder} lacks the perplexity that was recorded of the source."
            raise NybbleError(cause, "Give its place with --against.")
    except NybbleError as error:
        log.warning("%s Only the perplexity is measured. --against names an original.", error.cause)
        return None
    if overrides:  # it was recognized as its files describe it
        return ReadModel(original.opened, overrides, content)
    return original


def check_original(candidate: ScoredModel, original: ScoredModel, tokenizer: Tokenizer) -> None:
    """Refuse two models whose predictions cannot be compared. `tokenizer` stands for that of a model with none.

    Other weights get only a warning: a model may well be scored against its base, or against another checkpoint.
    """
    remedy = "Give --against the model's own original."
    if original.vocab_size != candidate.vocab_size:
        sizes = f"{original.vocab_size} and {candidate.vocab_size}"
        raise NybbleError(f"The two models have vocabularies of {sizes}.", remedy)
    if not are_tokenizers_alike(_own_tokenizer(candidate) or tokenizer, _own_tokenizer(original) or tokenizer):
        raise NybbleError("The two models have different tokenizers, so a token id means another text to each.", remedy)
    if isinstance(candidate, ReadModel) and isinstance(original, ReadModel):
        origin = recorded_origin(candidate.checkpoint)
        if origin is not None and origin.source.digest not in (None, original.content.digest):
            log.warning("The model in %s is not the one that the checkpoint was made from.", original.opened.name)


def _own_tokenizer(model: ScoredModel) -> Tokenizer | None:
    if isinstance(model, ReadModel) and has_tokenizer(model.opened.path):
        return Tokenizer(model.opened.path)
    return None
