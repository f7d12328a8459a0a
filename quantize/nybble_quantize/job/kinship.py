"""Checks that a model is a quantized copy of another, so that scoring it against that one means something."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.dense import LazyDense
from nybble_model.formats.lazy import fold
from nybble_model.progress import stage
from nybble_model.storage.companions import is_tokenizer_file, list_model_files
from nybble_model.storage.manifest import Manifest
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.job.preflight import held_out_windows
from nybble_quantize.job.scored_models import ReadModel
from nybble_quantize.quality.predictors import score_model

# Relative differences in perplexity. The first leaves room for float32 sums in another order, as on another device.
_SAME_PERPLEXITY = 2e-4
_SAME_DESPITE_DIGEST = 1e-5  # where a digest says otherwise, and a light fine-tune is the likelier cause
_SAMPLE_TEXT = "The 1,024 naïve Cats didn't\n\n    sleep():\t你好!"
_SAMPLED_ROWS = 64
# Rounding to 2 bits leaves a cosine of about 0.9, and AWQ's folded scales lower it. Unrelated weights have about 0.
_LEAST_COSINE = 0.3
_BFLOAT16_ROUNDING = 2**-8  # relative
_FLOAT16_ROUNDING = 2**-24  # absolute, among its smallest numbers


def has_tokenizer(folder: Path) -> bool:
    """Whether a model's folder has a vocabulary of its own."""
    return any(
        is_tokenizer_file(name) and name.startswith(("tokenizer.", "vocab.")) for name in list_model_files(folder)
    )


def are_tokenizers_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether they give a text the same ids. Added tokens do not count, as tools add one for padding."""
    vocabularies = [tokenizer.backend.get_vocab(with_added_tokens=False) for tokenizer in (first, second)]
    samples = [tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False) for tokenizer in (first, second)]
    return bool(vocabularies[0] == vocabularies[1] and samples[0] == samples[1])


def has_recorded_perplexity(model: ReadModel, manifest: Manifest, tokenizer: Tokenizer, ops: ExactBackend) -> bool:
    """Whether the model has the perplexity that a manifest records of its source. Saving it again keeps that."""
    evidence = manifest.evidence
    windows = held_out_windows(model.checkpoint.spec, tokenizer, num_predicted=evidence.num_tokens)
    predictor = model.predictor(ops)
    with stage("Checking the original"):
        perplexity = score_model(windows, predictor, predictor, ops.device).perplexity
    tolerance = _SAME_PERPLEXITY if manifest.source.digest is None else _SAME_DESPITE_DIGEST
    return abs(perplexity / evidence.original_perplexity - 1) <= tolerance


def find_other_base(candidate: ReadModel, original: ReadModel, tokenizer: Tokenizer, ops: ExactBackend) -> str | None:
    """What shows that the candidate was made from another model, as a clause. None if nothing does."""
    if _arithmetic(candidate.checkpoint.spec) != _arithmetic(original.checkpoint.spec):
        return "its config.json describes another model"
    manifest = candidate.checkpoint.manifest
    if manifest is not None and manifest.source.digest == original.content.digest:
        return None
    difference = _find_other_weights(candidate.checkpoint, original.checkpoint)
    if difference is not None:
        return difference
    if manifest is not None and not has_recorded_perplexity(original, manifest, tokenizer, ops):
        return "it records a source with other weights"
    return None


def _arithmetic(spec: ModelSpec) -> ModelSpec:
    """A spec without what quantizing tools change: some untie the head, or shorten the context."""
    return replace(spec, tie_word_embeddings=False, max_position_embeddings=0)


def _find_other_weights(candidate: Checkpoint, original: Checkpoint) -> str | None:
    """Other tools record no source. But they leave some tensors alone, and the rest resemble the original's.

    The layers' norms prove nothing, since AWQ and SmoothQuant fold scales into them.
    """
    for name in original.spec.final_norm.vectors:
        if not _are_same(candidate.vectors[name].read(), original.vectors[name].read()):
            return f"its {name} differs"
    embedding = original.layout.names.embedding
    # In a dense export of a quantized model, even the embedding has been rounded.
    keeps_embedding = candidate.format != "dense" and isinstance(candidate.matrices[embedding], LazyDense)
    if keeps_embedding and not _are_same(*_sample_rows(candidate, original, embedding)):
        return f"its {embedding} differs"
    for module in original.layout.matrices(original.spec.num_layers - 1):
        own, others = _sample_rows(candidate, original, module)
        if others.any() and torch.cosine_similarity(own.flatten(), others.flatten(), dim=0) < _LEAST_COSINE:
            return f"its {module} is unrelated"
    return None


def _sample_rows(candidate: Checkpoint, original: Checkpoint, module: str) -> tuple[Tensor, Tensor]:
    """The same rows of a matrix in each model, dequantized. Middle ones, as a vocabulary's ends may be unused."""
    num_rows, num_inputs = original.matrices[module].shape
    rows = slice(num_rows // 2, min(num_rows, num_rows // 2 + _SAMPLED_ROWS))
    matrix = candidate.matrices[module]
    own = fold(matrix.read(rows).dequantize(), matrix.transform, num_inputs)
    return own, original.matrices[module].read(rows).dequantize()


def _are_same(first: Tensor, second: Tensor) -> bool:
    """Apart from being saved in another 16-bit type."""
    return torch.allclose(first.float(), second.float(), rtol=_BFLOAT16_ROUNDING, atol=_FLOAT16_ROUNDING)
