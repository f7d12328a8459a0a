"""A multi-token-prediction head, as a decoder of one layer whose input joins tokens with hidden states."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_model.architecture.layout import DraftHeadLayout
from nybble_model.nn.context import StepContext
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.norm import Norm
from nybble_model.nn.weights import ModelWeights, load_matrix
from nybble_model.planning.sharding import Shard


class DraftHead(Decoder):
    """The whole of a `DraftHeadSpec` on one rank.

    Row i of a batch has the model's output at its position in `Batch.hidden`, and the token after that position.
    """

    def __init__(self, ops: Backend[Any], weights: ModelWeights, tables: Mapping[str, Loaded] | None = None) -> None:
        """`weights` come from `Checkpoint.open_draft_head`. `tables` are the model's, if this rank has them whole."""
        layout = weights.layout
        assert isinstance(layout, DraftHeadLayout)
        super().__init__(ops, weights, Shard.whole(layout.spec), tables=tables)
        self._embedding_norm = Norm(ops, weights, layout.own.embedding_norm)
        self._hidden_norm = Norm(ops, weights, layout.own.hidden_norm)
        projection = weights.matrices[layout.own.projection]
        self._projection = load_matrix(ops, weights, layout.own.projection)
        self._transform = None if projection.transform is None else projection.transform.to(ops.device)
        self.nbytes += self._embedding_norm.nbytes + self._hidden_norm.nbytes + self._projection.nbytes

    def _inputs(self, context: StepContext) -> tuple[Tensor, Tensor | None]:
        ops, batch = self._ops, context.batch
        assert batch.hidden is not None
        embedded = self._embedding(batch.token_ids, batch.positions)
        joined = ops.concat(self._embedding_norm(embedded), self._hidden_norm(batch.hidden))
        if self._transform is not None:
            joined = ops.prepare(joined, self._transform)
        return ops.linear(joined, self._projection), None
