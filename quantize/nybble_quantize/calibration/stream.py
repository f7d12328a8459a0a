"""Windows of text on their way through the model, one layer at a time."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import KV_BLOCK, Batch, make_batch
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.spec import LayerSpec
from nybble_model.formats.lazy import read_rows
from nybble_model.nn.caches import new_caches
from nybble_model.nn.context import SiteObserver, StepContext
from nybble_model.nn.embedding import Embedding
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.sharding import TensorRank

BATCH_TOKENS = 2048  # enough to hide the cost of dequantizing a weight


class Stream:
    """The residual stream of some text, in host memory. Only one batch of it is on the device at a time."""

    def __init__(self, windows: list[list[int]], weights: ModelWeights, ops: Backend[Any]) -> None:
        """It starts as the model's embedding of the windows, none of which is longer than the first."""
        self._ops = ops
        self._cache_groups = weights.layout.spec.cache_groups
        step = max(1, BATCH_TOKENS // len(windows[0]))
        self._batches = [self._make_batch(windows[first : first + step]) for first in range(0, len(windows), step)]
        batch_sizes = [len(batch.token_ids) for batch in self._batches]
        self.hidden = torch.empty(sum(batch_sizes), weights.layout.spec.hidden_size)  # [num_tokens, hidden_size]
        self.by_batch: tuple[Tensor, ...] = self.hidden.split(batch_sizes)  # views

        token_ids = torch.tensor(list(chain.from_iterable(windows)))
        distinct_ids, rows = token_ids.unique(return_inverse=True)
        embedding = _embedding_of(distinct_ids, weights)
        for x, own_rows, batch in zip(self.by_batch, rows.split(batch_sizes), self._batches, strict=True):
            x.copy_(embedding(own_rows, batch.positions.cpu()))

    def advance(self, layer: DecoderLayer) -> None:
        """Replace the stream with the layer's output."""
        for index, x in enumerate(self.by_batch):
            x.copy_(layer(x.to(self._ops.device), self.context(index, layer.spec)))

    def context(self, index: int, layer: LayerSpec, observer: SiteObserver | None = None) -> StepContext:
        """What the layer needs, beside the residual stream, to compute that batch. Its caches are empty."""
        batch = self._batches[index]
        num_blocks = dict.fromkeys(self._cache_groups, batch.page_tables[0].block_tables.numel())
        return StepContext(batch, new_caches(self._ops, [layer], TensorRank(), num_blocks), observer)

    def _make_batch(self, windows: list[list[int]]) -> Batch:
        """Whole windows, each in blocks of its own."""
        width = ceil_div(len(windows[0]), KV_BLOCK)
        tables = [list(range(index * width, (index + 1) * width)) for index in range(len(windows))]
        spans = [range(len(window)) for window in windows]
        token_ids = list(chain.from_iterable(windows))
        return make_batch(spans, tables, token_ids, self._ops.device, num_groups=len(self._cache_groups))


def _embedding_of(token_ids: Tensor, weights: ModelWeights) -> Embedding:
    """The model's embedding on the host, with only those rows of its table. The ids are sorted."""
    table = weights.matrices[weights.layout.names.embedding]
    ops = ReferenceBackend()
    return Embedding(ops, weights, ops.load(read_rows(table, token_ids)))
