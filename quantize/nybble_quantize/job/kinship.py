"""Checks that a model is a quantized copy of another, so that scoring it against that one means something."""

from dataclasses import replace
from pathlib import Path

from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.progress import stage
from nybble_model.storage.companions import is_tokenizer_file, list_model_files
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.storage.origin import Origin
from nybble_model.storage.quantization_config import GGUF
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.job.preflight import held_out_windows
from nybble_quantize.job.provenance import recorded_origin
from nybble_quantize.job.resemblance import find_other_weights
from nybble_quantize.job.scored_models import ReadModel
from nybble_quantize.quality.predictors import score_model

# Relative differences in perplexity. The first leaves room for float32 sums in another order, as on another device.
_SAME_PERPLEXITY = 2e-4
_SAME_DESPITE_DIGEST = 1e-5  # where a digest says otherwise, and a light fine-tune is the likelier cause
_SAMPLE_TEXT = "The 1,024 naïve Cats didn't\n\n    sleep():\t你好!"


def has_tokenizer(folder: Path) -> bool:
    """Whether a model's folder has a vocabulary of its own, as a GGUF file does."""
    if is_gguf(folder):
        return True
    return any(
        is_tokenizer_file(name) and name.startswith(("tokenizer.", "vocab.")) for name in list_model_files(folder)
    )


def are_tokenizers_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether they give a text the same ids. Added tokens do not count, as tools add one for padding."""
    added_ids = {*first.added_ids.values(), *second.added_ids.values()}  # which some have among their words too
    vocabularies = []
    for tokenizer in (first, second):
        words = tokenizer.backend.get_vocab(with_added_tokens=False)
        vocabularies.append({word: id_ for word, id_ in words.items() if id_ not in added_ids})
    samples = [tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False) for tokenizer in (first, second)]
    return bool(vocabularies[0] == vocabularies[1] and samples[0] == samples[1])


def has_recorded_perplexity(model: ReadModel, origin: Origin, tokenizer: Tokenizer, ops: ExactBackend) -> bool:
    """Whether the model has the perplexity that was recorded of a source. Saving it again keeps that.

    If none was recorded, only a digest speaks against the model.
    """
    evidence = origin.evidence
    if evidence is None:
        return origin.source.digest is None
    windows = held_out_windows(model.checkpoint.spec, tokenizer, num_predicted=evidence.num_tokens)
    predictor = model.predictor(ops)
    with stage("Checking the original"):
        perplexity = score_model(windows, predictor, predictor, ops.device).perplexity
    tolerance = _SAME_PERPLEXITY if origin.source.digest is None else _SAME_DESPITE_DIGEST
    return abs(perplexity / evidence.original_perplexity - 1) <= tolerance


def find_other_base(candidate: ReadModel, original: ReadModel, tokenizer: Tokenizer, ops: ExactBackend) -> str | None:
    """What shows that the candidate was made from another model, as a clause. None if nothing does."""
    if candidate.checkpoint.format == GGUF:  # which rounds some settings, and leaves others out
        if _shapes(candidate.checkpoint) != _shapes(original.checkpoint):
            return "its matrices have other names or shapes"
    elif _arithmetic(candidate.checkpoint.spec) != _arithmetic(original.checkpoint.spec):
        return "its config.json describes another model"
    origin = recorded_origin(candidate.checkpoint)
    names_original = origin is not None and origin.source.digest == original.content.digest
    if names_original and candidate.checkpoint.manifest is not None:  # so its weights have been verified
        return None
    difference = find_other_weights(candidate.checkpoint, original.checkpoint)
    if difference is not None:
        return difference
    if origin is not None and not names_original and not has_recorded_perplexity(original, origin, tokenizer, ops):
        return "it records a source with other weights"
    return None


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """Those of its matrices but the head, which may be tied in one copy and not in another."""
    head = checkpoint.layout.names.head
    return {module: matrix.shape for module, matrix in checkpoint.matrices.items() if module != head}


def _arithmetic(spec: ModelSpec) -> ModelSpec:
    """A spec without what quantizing tools change: some untie the head, or shorten the context."""
    return replace(spec, tie_word_embeddings=False, max_position_embeddings=0)
