"""Scans a head's vocabulary in bounded memory."""

from collections.abc import Iterator

from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.formats.lazy import LazyWeight
from nybble_model.host import release_freed_memory

_CHUNK_LOGITS = 1 << 21


def vocabulary_chunks(head: LazyWeight, x: Tensor) -> Iterator[slice]:
    """Runs of the head's rows whose logits for x take a few megabytes."""
    return logit_chunks(head.shape[0], row_cost=max(x.shape))  # its weights or its logits, whichever are more


def logit_chunks(vocab_size: int, row_cost: int) -> Iterator[slice]:
    """Runs of the vocabulary that take a few megabytes, where each of its tokens takes `row_cost` floats."""
    chunks = row_chunks((vocab_size, row_cost), _CHUNK_LOGITS)
    for index, rows in enumerate(chunks, start=1):
        yield rows
        if index % 8 == 0:  # glibc may find no place for the next logits among the freed ones, and keep gigabytes
            release_freed_memory()
