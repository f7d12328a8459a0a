"""Per-layer embeddings, and the sublayer that mixes one into the residual stream."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_model.architecture.layer_embedding import EmbeddingGateSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.embedding import Lookup
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import ALONE, TensorGroup
from nybble_model.nn.weights import ModelWeights, load_matrix


class LayerEmbedding:
    """The model's `LayerEmbeddingSpec`. The caller loads `table`, whose rows start at token `first_id`.

    Every tensor rank has the whole projection, which is small beside the table.
    """

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, table: Loaded, first_id: int = 0, group: TensorGroup = ALONE
    ) -> None:
        spec = weights.layout.spec.layer_embedding
        assert spec is not None
        self._ops = ops
        self._lookup = Lookup(ops, weights.matrices[spec.table], table, first_id, group, scale=spec.table_scale)
        projection = weights.matrices[spec.projection]
        self._transform = None if projection.transform is None else projection.transform.to(ops.device)
        self._projection = ops.without_rounding(load_matrix(ops, weights, spec.projection))
        self._norm = Norm(ops, weights, spec.norm)
        self.nbytes = self._projection.nbytes + self._norm.nbytes

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """[num_tokens, total_width], given the tokens and their ordinary embeddings."""
        ops = self._ops
        if self._transform is not None:
            embedded = ops.prepare(embedded, self._transform)
        projected = self._norm(ops.linear(embedded, self._projection))
        return ops.add(projected, self._lookup(token_ids))


class EmbeddingGate:
    """The mixer of an `EmbeddingGateSpec`."""

    nbytes = 0

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: EmbeddingGateSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        channels = spec.channels.cut(group.rank.size, group.rank.index)
        self._own_channels = slice(channels.start, channels.stop)

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        (gate,) = project(self._spec.sites[0], SiteInput(x))
        embedding = context.layer_embeddings[self._spec.layer][:, self._own_channels]
        return SiteInput(self._ops.activate(gate, self._spec.activation, embedding))
