"""What a pipeline stage hands to the next: one tensor with a row for each token.

    residual stream | embeddings of the layers to come | keys and values of each cache that those layers borrow

Most models have only the first. Each tensor rank hands on its own KV heads, to its counterpart in the next stage.
"""

from functools import reduce
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.spec import ModelSpec
from nybble_model.nn.context import StepContext
from nybble_model.planning.sharding import TensorRank


class Handoff:
    """The columns that cross from the layers before number `boundary` to the others."""

    def __init__(self, spec: ModelSpec, boundary: int, rank: TensorRank) -> None:
        self._hidden_size = spec.hidden_size
        self._layer_width = 0 if spec.layer_embedding is None else spec.layer_embedding.width
        self._embeddings_width = self._layer_width * (spec.num_layers - boundary)
        written = {state.name for state in spec.states(range(boundary))}
        self._kv_widths: dict[str, int] = {}
        for state in spec.states(range(boundary, spec.num_layers)):
            if state.name in written:
                _, kv_heads = state.heads.heads(rank.size, rank.index)
                self._kv_widths[state.name] = len(kv_heads) * state.heads.head_dim
        self.width = self._hidden_size + self._embeddings_width + 2 * sum(self._kv_widths.values())

    def pack(self, ops: Backend[Any], residual: Tensor, embeddings: Tensor | None, context: StepContext) -> Tensor:
        """[num_tokens, width]. The last columns of `embeddings` are those of the layers to come."""
        parts = [residual]
        if embeddings is not None and self._embeddings_width:
            parts.append(embeddings[:, -self._embeddings_width :])
        for name in self._kv_widths:
            parts += context.shared_kv[name]
        return reduce(ops.concat, parts)

    def unpack(self, packed: Tensor, context: StepContext) -> tuple[Tensor, Tensor | None]:
        """The residual stream and the embeddings of the layers to come. The keys and values go into `context`."""
        if self.width == self._hidden_size:
            return packed, None
        start = self._hidden_size + self._embeddings_width
        embeddings = packed[:, self._hidden_size : start] if self._embeddings_width else None
        for name, width in self._kv_widths.items():
            keys, values = packed[:, start : start + width], packed[:, start + width : start + 2 * width]
            context.shared_kv[name] = context.unwritten_kv[name] = keys, values
            start += 2 * width
        return packed[:, : self._hidden_size], embeddings
