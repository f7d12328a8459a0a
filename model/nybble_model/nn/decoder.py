"""The one decoder, for every family and back end.

Forward methods in this package compute only with the back end's ops, so that it can record them once and
replay them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, KVCache, Loaded
from nybble_kernels.batch import Batch
from nybble_model.nn.caches import new_caches
from nybble_model.nn.context import SiteObserver, StepContext
from nybble_model.nn.embedding import Embedding
from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.parallel import AllReduce, TensorGroup
from nybble_model.nn.rounding import NONE_SPARED, Rounding
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.sharding import Shard
from nybble_model.progress import stage, tracked


class Decoder:
    """One rank's shard of a model: some of its layers, and perhaps the embedding and the head."""

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, shard: Shard, all_reduce: AllReduce | None = None
    ) -> None:
        self._ops = ops
        self._shard = shard
        layout = weights.layout
        self.spec = layout.spec
        group = TensorGroup(shard.rank, all_reduce)

        # The largest matrices go first, so that their temporary copies come while little else is resident.
        with stage("Loading the embedding"):
            tables = _load_tables(ops, weights, shard)
        self.nbytes = sum(table.nbytes for table in tables.values())
        if shard.has_embedding:
            self._embedding = Embedding(ops, weights, tables[layout.names.embedding], shard.vocab.start, group)
            self.nbytes += self._embedding.nbytes
        if shard.has_head:
            self._head = Head(ops, weights)
            self._head_rows = tables[layout.head]
            self.nbytes += self._head.nbytes
        indices = tracked("Loading the layers", shard.layers)
        self.layers = [DecoderLayer(ops, weights, self.spec.layers[index], group) for index in indices]
        self.nbytes += sum(layer.nbytes for layer in self.layers)

    def new_kv_caches(self, num_blocks: Sequence[int], dtype: torch.dtype | None = None) -> dict[str, KVCache]:
        """Empty caches for its layers. `num_blocks` has an entry for each of the model's cache groups.

        Their `dtype` is by default the back end's.
        """
        ops = self._ops
        if dtype is not None and dtype != ops.kv_dtype:
            ops = ops.with_kv_dtype(dtype)
        by_group = dict(zip(self.spec.cache_groups, num_blocks, strict=True))
        return new_caches(ops, (layer.spec for layer in self.layers), self._shard.rank, by_group)

    def __call__(
        self,
        batch: Batch,
        caches: Mapping[str, KVCache],
        observer: SiteObserver | None = None,
        rounding: Rounding = NONE_SPARED,
        routes: Mapping[str, Tensor] | None = None,  # by layer: what its experts follow, in place of their router
    ) -> Tensor:
        """[num_logits, shard's vocab] fp32 logits, or before the last stage [num_tokens, hidden_size] activations.

        The batch's keys and values are written to `caches`.
        """
        x = self._embedding(batch.token_ids, batch.positions) if self._shard.has_embedding else batch.hidden
        assert x is not None
        context = StepContext(batch, caches, observer, rounding)
        for layer in self.layers:
            x = layer(x, context if routes is None else replace(context, routes=routes.get(layer.spec.name)))
        if not self._shard.has_head:
            return x
        x = self._ops.logit_rows(x, batch)
        return self._head.logits(self._head.prepare(x), self._head_rows, rounding)


def _load_tables(ops: Backend[Any], weights: ModelWeights, shard: Shard) -> dict[str, Loaded]:
    """The shard's rows of the embedding and of the head, by module. A tied pair is loaded once."""
    modules = []
    if shard.has_embedding:
        modules.append(weights.layout.names.embedding)
    if shard.has_head:
        modules.append(weights.layout.head)
    rows = slice(shard.vocab.start, shard.vocab.stop)
    return {module: ops.load(weights.matrices[module].read(rows)) for module in dict.fromkeys(modules)}
