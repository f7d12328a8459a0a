"""The one decoder, for every family and back end.

Forward methods in this package compute only with the back end's ops, so that it can record them once and
replay them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Cache, Loaded
from nybble_kernels.batch import Batch
from nybble_model.nn.caches import new_caches, new_slot_caches
from nybble_model.nn.context import AddAdapters, SiteObserver, StepContext
from nybble_model.nn.embedding import Embedding
from nybble_model.nn.handoff import Handoff
from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.layer_embedding import LayerEmbedding
from nybble_model.nn.parallel import AllReduce, TensorGroup
from nybble_model.nn.rounding import NONE_SPARED, Rounding
from nybble_model.nn.weights import ModelWeights, load_matrix
from nybble_model.planning.sharding import Shard
from nybble_model.progress import stage, tracked

# Is given a batch's slots in the first cache group, perhaps followed by stale ones, and the batch's output after the
# final norm, [num_tokens, hidden_size]. Like a collective, it may only enqueue work on a GPU.
HiddenSink = Callable[[Tensor, Tensor], None]


class Decoder:
    """One rank's shard of a model: some of its layers, and perhaps the embedding and the head."""

    def __init__(
        self,
        ops: Backend[Any],
        weights: ModelWeights,
        shard: Shard,
        all_reduce: AllReduce | None = None,
        *,
        tables: Mapping[str, Loaded] | None = None,
    ) -> None:
        """`tables` are those of another decoder with the same embedding and head, whose memory this one shares."""
        self._ops = ops
        self._shard = shard
        layout = weights.layout
        self.spec = layout.spec
        group = TensorGroup(shard.rank, all_reduce)
        self._received = Handoff(self.spec, shard.layers.start, shard.rank)
        self._handed_on = Handoff(self.spec, shard.layers.stop, shard.rank)
        self.received_width = self._received.width  # of `Batch.hidden`, on a stage after the first

        # The largest matrices go first, so that their temporary copies come while little else is resident.
        self.nbytes = 0
        if tables is None:
            with stage("Loading the embedding"):
                tables = _load_tables(ops, weights, shard)
            self.nbytes += sum(table.nbytes for table in tables.values())
        self.tables = tables
        if shard.has_embedding:
            self._embedding = Embedding(ops, weights, tables[layout.names.embedding], shard.vocab.start, group)
            self.nbytes += self._embedding.nbytes
        self._layer_embedding = None
        if shard.has_embedding and self.spec.layer_embedding is not None:
            table = tables[self.spec.layer_embedding.table]
            self._layer_embedding = LayerEmbedding(ops, weights, table, shard.vocab.start, group)
            self.nbytes += self._layer_embedding.nbytes
        if shard.has_head:
            self._head = Head(ops, weights)
            self._head_rows = tables[layout.head]
            self.nbytes += self._head.nbytes
        indices = tracked("Loading the layers", shard.layers)
        self.layers = [DecoderLayer(ops, weights, self.spec.layers[index], group) for index in indices]
        self.nbytes += sum(layer.nbytes for layer in self.layers)

    def new_kv_caches(
        self, num_blocks: Sequence[int], dtype: torch.dtype | None = None, *, num_slots: int = 1, max_drafts: int = 0
    ) -> dict[str, Cache]:
        """Empty caches for its layers. `num_blocks` has an entry for each of the model's cache groups.

        Their `dtype` is by default the back end's. Recurrent state gets `num_slots` slots, which can each save
        `max_drafts` draft tokens.
        """
        ops = self._ops
        if dtype is not None and dtype != ops.kv_dtype:
            ops = ops.with_kv_dtype(dtype)
        by_group = dict(zip(self.spec.cache_groups, num_blocks, strict=True))
        layers, rank = self._shard.layers, self._shard.rank
        pages = new_caches(ops, self.spec.states(layers), rank, by_group)
        slots = new_slot_caches(ops, self.spec.recurrent_states(layers), rank, num_slots, max_drafts)
        return {**pages, **slots}

    def __call__(
        self,
        batch: Batch,
        caches: Mapping[str, Cache],
        observer: SiteObserver | None = None,
        rounding: Rounding = NONE_SPARED,
        routes: Mapping[str, Tensor] | None = None,  # by layer: what its experts follow, in place of their router
        hidden_sink: HiddenSink | None = None,
        adapters: AddAdapters | None = None,
    ) -> Tensor:
        """[num_logits, shard's vocab] fp32 logits, or before the last stage the `Handoff` to the next.

        The batch's keys, values and recurrent states are written to `caches`.
        """
        context = StepContext(batch, caches, observer, rounding, adapters)
        x, embeddings = self._inputs(context)
        if embeddings is not None:
            assert self.spec.layer_embedding is not None
            by_layer = embeddings.split(self.spec.layer_embedding.width, dim=1)
            context.layer_embeddings.update(enumerate(by_layer, start=self.spec.num_layers - len(by_layer)))
        for layer in self.layers:
            x = layer(x, context if routes is None else replace(context, routes=routes.get(layer.spec.name)))
        if not self._shard.has_head:
            return self._handed_on.pack(self._ops, x, embeddings, context)
        if hidden_sink is not None:
            self._ops.communicate(self._head.norm(x), partial(hidden_sink, batch.page_tables[0].slots))
        x = self._ops.logit_rows(x, batch)
        return self._head.logits(self._head.prepare(x), self._head_rows, rounding)

    def _inputs(self, context: StepContext) -> tuple[Tensor, Tensor | None]:
        """The residual stream before its layers, and any per-layer embeddings from there to the model's last layer."""
        batch = context.batch
        if not self._shard.has_embedding:
            assert batch.hidden is not None
            return self._received.unpack(batch.hidden, context)
        x = self._embedding(batch.token_ids, batch.positions)
        return x, None if self._layer_embedding is None else self._layer_embedding(batch.token_ids, x)


def _load_tables(ops: Backend[Any], weights: ModelWeights, shard: Shard) -> dict[str, Loaded]:
    """The shard's rows of the embeddings and of the head, by module. A tied pair is loaded once."""
    modules = []
    if shard.has_embedding:
        modules += weights.layout.token_tables
    if shard.has_head:
        modules.append(weights.layout.head)
    rows = slice(shard.vocab.start, shard.vocab.stop)
    return {module: load_matrix(ops, weights, module, rows) for module in dict.fromkeys(modules)}
