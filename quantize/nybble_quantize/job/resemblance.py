"""Tells from weights alone whether a checkpoint is a quantized copy of a model. Other tools record no source."""

import math

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.dense import LazyDense
from nybble_model.formats.lazy import fold

_SAMPLED_ROWS = 64
# Rounding to 2 bits leaves a cosine of about 0.9, and AWQ's folded scales lower it. Unrelated weights have about 0.
_LEAST_COSINE = 0.3
_BFLOAT16_ROUNDING = 2**-8  # relative
_FLOAT16_ROUNDING = 2**-24  # absolute, among its smallest numbers
# How far a rotated embedding's rows may have moved, relative to their length. Unrelated rows give 1 or more.
_MOST_DRIFT_IF_KEPT = 2 * _BFLOAT16_ROUNDING
_MOST_DRIFT_IF_ROUNDED = 0.5


def find_other_weights(candidate: Checkpoint, original: Checkpoint) -> str | None:
    """What shows that the candidate has another model's weights, as a clause. None if nothing does.

    Tools leave some tensors alone, and the rest resemble the original's. The layers' norms prove nothing, since AWQ
    and SmoothQuant fold scales into them.
    """
    embedding = original.layout.names.embedding
    own_rows, original_rows = _sample_rows(candidate, original, embedding)
    # In a dense export of a quantized model, even the embedding has been rounded.
    keeps_embedding = candidate.format != "dense" and isinstance(candidate.matrices[embedding], LazyDense)
    if _are_unrelated(own_rows, original_rows):
        # QuaRot and SpinQuant rotate the residual stream and fold the norms away, so no other tensor would match.
        most_drift = _MOST_DRIFT_IF_KEPT if keeps_embedding else _MOST_DRIFT_IF_ROUNDED
        return None if _is_rotation(own_rows, original_rows, most_drift) else f"its {embedding} differs"

    for name in original.spec.final_norm.vectors:
        if not _are_same(candidate.vectors[name].read(), original.vectors[name].read()):
            return f"its {name} differs"
    if keeps_embedding and not _are_same(own_rows, original_rows):
        return f"its {embedding} differs"
    for module in original.layout.matrices(original.spec.num_layers - 1):
        if _are_unrelated(*_sample_rows(candidate, original, module)):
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


def _are_unrelated(own: Tensor, original: Tensor) -> bool:
    cosine = torch.cosine_similarity(own.flatten(), original.flatten(), dim=0)
    return bool(original.any() and cosine < _LEAST_COSINE)


def _is_rotation(own: Tensor, original: Tensor, most_drift: float) -> bool:
    """Whether [num_rows, hidden_size] rows are the original's, rotated. QuaRot first subtracts each row's mean."""
    centred = original - original.mean(dim=1, keepdim=True)
    return min(_drift(own, original), _drift(own, centred)) <= most_drift


def _drift(own: Tensor, original: Tensor) -> float:
    """How far the rows have moved apart from a rotation, relative to their length.

    A rotation keeps the rows' inner products. Random errors of that relative size change each product by about
    drift * length^2 * sqrt(2 / hidden_size).
    """
    change = own @ own.T - original @ original.T
    squared_length = original.square().sum(dim=1).mean()
    return float(change.square().mean().sqrt() / squared_length) * math.sqrt(original.shape[1] / 2)
