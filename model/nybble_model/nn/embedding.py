"""From token ids to the start of the residual stream."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_model.formats.lazy import LazyWeight, folding_steps
from nybble_model.nn.parallel import ALONE, TensorGroup
from nybble_model.nn.weights import ModelWeights, load_matrix


class Lookup:
    """The rows of a matrix by token, times `scale`. This rank has those in `table`, which start at `first_id`."""

    def __init__(
        self, ops: Backend[Any], matrix: LazyWeight, table: Loaded, first_id: int, group: TensorGroup, *, scale: float
    ) -> None:
        self._ops = ops
        self._table = table
        self._first_id = first_id
        self._group = group
        self._scale = scale
        # A table with a transform stores transformed rows, so each row that is looked up is turned back.
        self._undo_transform = [step.to(ops.device) for step in folding_steps(matrix.transform)]

    def __call__(self, token_ids: Tensor) -> Tensor:
        ops = self._ops
        x = ops.embed(token_ids, self._table, self._first_id)
        x = self._group.sum(ops, x)
        for step in self._undo_transform:
            x = ops.prepare(x, step)
        return x if self._scale == 1 else ops.scale(x, self._scale)


class Embedding:
    """The token embedding with its multiplier, and learned positions if the model has them.

    The caller loads `table`, whose rows start at token `first_id`, because a tied head shares it.
    """

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, table: Loaded, first_id: int = 0, group: TensorGroup = ALONE
    ) -> None:
        self._ops = ops
        names = weights.layout.names
        scale = weights.layout.spec.embedding_scale
        self._lookup = Lookup(ops, weights.matrices[names.embedding], table, first_id, group, scale=scale)
        self._positions: Loaded | None = None
        if names.position_embedding:
            self._positions = load_matrix(ops, weights, names.position_embedding)
        self.nbytes = 0 if self._positions is None else self._positions.nbytes

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """[num_tokens, hidden_size]."""
        x = self._lookup(token_ids)
        if self._positions is not None:
            x = self._ops.add(x, self._ops.embed(positions, self._positions))
        return x
