"""Windows of text on their way through the model, one layer at a time."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import KV_BLOCK, Batch, make_batch
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.spec import LayerSpec, ModelSpec
from nybble_model.formats.lazy import read_rows
from nybble_model.nn.caches import new_caches, new_slot_caches
from nybble_model.nn.context import SiteObserver, StepContext
from nybble_model.nn.embedding import Embedding
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.layer_embedding import LayerEmbedding
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.sharding import TensorRank

BATCH_TOKENS = 2048  # enough to hide the cost of dequantizing a weight
_HEAPS_FACTOR = 100  # a text of n tokens seldom has more than this times the root of n distinct ones (Heaps' law)


_KeysAndValues = dict[str, tuple[Tensor, Tensor]]  # by the name of the state


class _KeptOnHost(_KeysAndValues):
    """A context's `shared_kv`, which also puts a copy of each entry into `kept`, for the layers to come."""

    def __init__(self, kept: _KeysAndValues) -> None:
        super().__init__()
        self._kept = kept

    def __setitem__(self, name: str, keys_and_values: tuple[Tensor, Tensor]) -> None:
        super().__setitem__(name, keys_and_values)
        keys, values = keys_and_values
        self._kept[name] = keys.detach().cpu(), values.detach().cpu()


def windows_per_batch(windows: list[list[int]]) -> int:
    """How many of the windows a stream runs at once."""
    return max(1, BATCH_TOKENS // len(windows[0]))


class Stream:
    """The residual stream of some text, in host memory. Only one batch of it is on the device at a time.

    Beside it go the per-layer embeddings, and the keys and values of caches that later layers borrow. Those layers
    get what the owner made when it last ran in one of this stream's contexts.
    """

    def __init__(self, windows: list[list[int]], weights: ModelWeights, ops: Backend[Any]) -> None:
        """It starts as the model's embedding of the windows, none of which is longer than the first."""
        self._ops = ops
        self._spec = weights.layout.spec
        self._cache_groups = self._spec.cache_groups
        step = windows_per_batch(windows)
        self._batches = [self._make_batch(windows[first : first + step]) for first in range(0, len(windows), step)]
        batch_sizes = [len(batch.token_ids) for batch in self._batches]
        self.hidden = torch.empty(sum(batch_sizes), weights.layout.spec.hidden_size)  # [num_tokens, hidden_size]
        self.by_batch: tuple[Tensor, ...] = self.hidden.split(batch_sizes)  # views

        token_ids = torch.tensor(list(chain.from_iterable(windows)))
        distinct_ids, rows = token_ids.unique(return_inverse=True)
        embedding = _embedding_of(distinct_ids, weights)
        self._rows = rows.split(batch_sizes)  # by batch, each token's place among the distinct ones
        for x, own_rows, batch in zip(self.by_batch, self._rows, self._batches, strict=True):
            x.copy_(embedding(own_rows, batch.positions.cpu()))
        self._layer_embeddings = _layer_embeddings_of(distinct_ids, weights, embedding)
        self._shared_kv: list[_KeysAndValues] = [{} for _ in self._batches]

    def advance(self, layer: DecoderLayer, observer: SiteObserver | None = None) -> None:
        """Replace the stream with the layer's output."""
        for index, x in enumerate(self.by_batch):
            x.copy_(layer(x.to(self._ops.device), self.context(index, layer.spec, observer)))

    def context(self, index: int, layer: LayerSpec, observer: SiteObserver | None = None) -> StepContext:
        """What the layer needs, beside the residual stream, to compute that batch. Its caches are empty."""
        batch = self._batches[index]
        num_blocks = dict.fromkeys(self._cache_groups, batch.page_tables[0].block_tables.numel())
        pages = new_caches(self._ops, layer.states, TensorRank(), num_blocks)
        slots = new_slot_caches(self._ops, layer.recurrent_states, TensorRank(), batch.size.num_seqs)
        context = StepContext(batch, {**pages, **slots}, observer, shared_kv=_KeptOnHost(self._shared_kv[index]))
        device = self._ops.device
        for state in layer.states:
            if state.is_borrowed:
                keys, values = self._shared_kv[index][state.name]
                context.unwritten_kv[state.name] = keys.to(device), values.to(device)
        if self._layer_embeddings is not None:
            number = [each.name for each in self._spec.layers].index(layer.name)
            context.layer_embeddings[number] = self._layer_embeddings[self._rows[index], number].to(device)
        return context

    def _make_batch(self, windows: list[list[int]]) -> Batch:
        """Whole windows, each in blocks of its own."""
        width = ceil_div(max(map(len, windows)), KV_BLOCK)
        tables = [list(range(index * width, (index + 1) * width)) for index in range(len(windows))]
        spans = [range(len(window)) for window in windows]
        token_ids = list(chain.from_iterable(windows))
        return make_batch(spans, tables, token_ids, self._ops.device, num_groups=len(self._cache_groups))


def _embedding_of(token_ids: Tensor, weights: ModelWeights) -> Embedding:
    """The model's embedding on the host, with only those rows of its table. The ids are sorted."""
    table = weights.matrices[weights.layout.names.embedding]
    ops = ReferenceBackend()
    return Embedding(ops, weights, ops.load(read_rows(table, token_ids)))


def _layer_embeddings_of(token_ids: Tensor, weights: ModelWeights, embedding: Embedding) -> Tensor | None:
    """[len(token_ids), num_layers, width], if the model has them. `embedding` has the rows of the same sorted ids."""
    spec = weights.layout.spec.layer_embedding
    if spec is None:
        return None
    ops = ReferenceBackend()
    layer_embedding = LayerEmbedding(ops, weights, ops.load(read_rows(weights.matrices[spec.table], token_ids)))
    values = torch.empty(len(token_ids), spec.total_width)
    for rows in torch.arange(len(token_ids)).split(BATCH_TOKENS):
        values[rows] = layer_embedding(rows, embedding(rows, positions=torch.zeros_like(rows)))
    return values.view(len(token_ids), spec.num_layers, spec.width)


def side_floats(spec: ModelSpec, num_tokens: int) -> int:
    """An upper estimate of the floats that a stream of so many tokens holds beside the residual stream."""
    shared = [state for state in spec.states(range(spec.num_layers)) if state.name in spec.shared_states]
    count = num_tokens * sum(2 * state.heads.num_kv_heads * state.heads.head_dim for state in shared)
    if spec.layer_embedding is not None:
        num_distinct = min(num_tokens, spec.vocab_size, math.ceil(_HEAPS_FACTOR * math.sqrt(num_tokens)))
        count += num_distinct * spec.layer_embedding.total_width
    return count
