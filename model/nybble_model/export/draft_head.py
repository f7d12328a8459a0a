"""Carries a model's multi-token-prediction head into a copy of the model."""

import logging

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.dequantized import Dequantized
from nybble_model.formats.stacks import published_stacks, unstack

log = logging.getLogger(__name__)


def head_to_keep(checkpoint: Checkpoint) -> Checkpoint | None:
    """The head, if the files hold one. The model works without it, so one that cannot be read is only warned of."""
    try:
        return checkpoint.open_draft_head()
    except NybbleError as error:
        log.warning("The multi-token-prediction head is left out. %s", error.cause)
        return None


def dense_head_tensors(head: Checkpoint, dtype: torch.dtype) -> dict[str, Tensor]:
    """The head's own tensors, dequantized and under their published names. Other tools too leave a head dense."""
    layout = head.layout
    tensors = {name: vector.read().to(dtype) for name, vector in head.vectors.items()}
    for module in (*layout.unquantized, *layout.matrices(0)):
        tensors |= dense_tensors(layout, module, Dequantized(head.matrices[module], dtype).read().values)
    return unstack(tensors, published_stacks(layout, 0))
