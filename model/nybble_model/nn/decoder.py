"""The one decoder, for every family and back end, in calibration as in serving.

The forward methods compute only with the back end's ops, so that it can record them once and replay them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.batch import Batch
from nybble_kernels.weights import ALL
from nybble_model.architecture.layout import ROLES, Role
from nybble_model.formats.lazy import folding_steps
from nybble_model.nn.layers import Norm, Piece, Positions, Projection
from nybble_model.planning.sharding import Shard, cut_inputs, sort_inputs, span

if TYPE_CHECKING:  # the benchmarks run the decoder without the libraries that the readers need
    from nybble_model.checkpoint import Checkpoint

# Overwrites a tensor with its sum over the tensor ranks. None where there is one rank.
AllReduce = Callable[[Tensor], None] | None


def _summed(ops: Backend[Any], x: Tensor, all_reduce: AllReduce) -> Tensor:
    return ops.communicate(x, all_reduce) if all_reduce else x


class Block:
    def __init__(
        self, ops: Backend[Any], checkpoint: Checkpoint, layer: int, shard: Shard, all_reduce: AllReduce = None
    ) -> None:
        self._all_reduce = all_reduce
        self._ops, self._checkpoint, self._layer, self._shard = ops, checkpoint, layer, shard
        layout = checkpoint.layout
        norms = (layout.names.attention_norm, layout.names.mlp_norm, *layout.names.qk_norms)
        self.attention_norm, self.mlp_norm, *self._qk_norms = (
            Norm(ops, checkpoint, layout.in_block(layer, name)) for name in norms
        )
        loaded = {role: self.load_projection(role) for role in ROLES}
        # The quantizer swaps these, to watch a projection's inputs and to try its new weights.
        self.projections: dict[Role, Callable[[Tensor], list[Tensor]]] = dict(loaded)
        self.nbytes = sum(part.nbytes for part in (self.attention_norm, self.mlp_norm, *self._qk_norms))
        self.nbytes += sum(projection.nbytes for projection in loaded.values())

    def __call__(self, x: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch) -> Tensor:
        ops = self._ops
        attended = self.projections["out"](self.attend(x, angles, cache, batch))[0]
        if self._checkpoint.spec.parallel_residual:
            return ops.add(x, _summed(ops, ops.add(attended, self._mlp(x)), self._all_reduce))
        x = ops.add(x, _summed(ops, attended, self._all_reduce))
        return ops.add(x, _summed(ops, self._mlp(x), self._all_reduce))

    def attend(self, x: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch) -> Tensor:
        """From the residual stream to the input of the "out" projection."""
        ops, spec = self._ops, self._checkpoint.spec
        q, k, v = self.projections["qkv"](self.attention_norm(x))
        if self._qk_norms:
            q, k = self._qk_norms[0](q), self._qk_norms[1](k)
        if angles is not None:
            q, k = ops.rotate(q, angles, spec.head_dim), ops.rotate(k, angles, spec.head_dim)
        scale, window = spec.attention_scales[self._layer], spec.sliding_windows[self._layer]
        return ops.attention(q, k, v, cache, batch, group=0, scale=scale, window=window)

    def expand(self, x: Tensor) -> Tensor:
        """From the residual stream to the input of the "down" projection, in the order of `sort_inputs`."""
        gate, *up = self.projections["up"](self.mlp_norm(x))
        return self._ops.activate(gate, self._checkpoint.spec.activation, *up)

    def _mlp(self, x: Tensor) -> Tensor:
        return self.projections["down"](self.expand(x))[0]

    def load_projection(self, role: Role) -> Projection:
        """This shard's part of the role's weights, as the checkpoint has them now."""
        checkpoint, shard = self._checkpoint, self._shard
        spec, modules = checkpoint.spec, checkpoint.layout.linears(self._layer, role)

        order, down = sort_inputs(checkpoint.matrices[checkpoint.layout.linears(self._layer, "down")[0]])

        def piece(module: str, rows: slice = ALL, inputs: slice = ALL) -> Piece:
            matrix, bias = checkpoint.matrices[module], checkpoint.vectors.get(f"{module}.bias")
            columns, transform = cut_inputs(down if role == "down" else matrix, inputs)
            weight = matrix.read(rows, columns)
            return Piece(weight, bias.read(rows) if bias and (inputs is ALL or shard.adds_biases) else None, transform)

        q, kv = span(shard.heads, spec.head_dim), span(shard.kv_heads, spec.head_dim)
        if role == "up" and order is not None:
            pieces = [piece(module).rows(order[span(shard.mlp)]) for module in modules]
        elif role == "up":
            pieces = [piece(module, span(shard.mlp)) for module in modules]
        elif role != "qkv":
            pieces = [piece(modules[0], inputs=q if role == "out" else span(shard.mlp))]
        elif len(modules) == 3:
            pieces = [piece(module, rows) for module, rows in zip(modules, (q, kv, kv), strict=True)]
        elif checkpoint.layout.names.qkv_per_head:
            pieces = _split_heads(piece(modules[0], span(shard.heads, 3 * spec.head_dim)), spec.head_dim)
        else:
            third = spec.num_attention_heads * spec.head_dim
            pieces = [piece(modules[0], span(shard.heads, spec.head_dim, part * third)) for part in range(3)]
        return Projection(self._ops, pieces)


def _split_heads(fused: Piece, head_dim: int) -> list[Piece]:
    """Rows in the order (head, part, channel) -> q, k and v."""
    by_part = torch.arange(fused.weight.shape[0]).view(-1, 3, head_dim).transpose(0, 1).flatten(1)
    return [fused.rows(rows) for rows in by_part]


class Decoder:
    """One rank's shard of the model."""

    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, shard: Shard, all_reduce: AllReduce = None) -> None:
        self._ops, self._shard, self._all_reduce, self.spec = ops, shard, all_reduce, checkpoint.spec
        layout = checkpoint.layout
        # The largest matrices go first, so that their temporary copies come while little else is resident.
        wanted = [layout.names.embedding] * shard.has_embedding + [layout.head] * shard.has_head
        tables = {name: ops.load(checkpoint.matrices[name].read(span(shard.vocab))) for name in dict.fromkeys(wanted)}
        self._embedding, self._head = tables.get(layout.names.embedding), tables.get(layout.head)
        transform = checkpoint.matrices[layout.head].transform
        self._head_transform = transform and transform.to(ops.device)
        steps = folding_steps(checkpoint.matrices[layout.names.embedding].transform)
        self._embedding_steps = [step.to(ops.device) for step in steps]
        self._positions = Positions(ops, checkpoint, with_table=shard.has_embedding)
        self._blocks = [Block(ops, checkpoint, layer, shard, all_reduce) for layer in shard.layers]
        self._final_norm = Norm(ops, checkpoint, layout.names.final_norm)
        parts = (*tables.values(), self._positions, *self._blocks, self._final_norm)
        self.nbytes: int = sum(part.nbytes for part in parts)

    def new_kv_caches(self, num_blocks: int) -> list[KVCache]:
        return [self._ops.new_kv_cache(num_blocks, len(self._shard.kv_heads), self.spec.head_dim) for _ in self._blocks]

    def __call__(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        """[num_logits, shard's vocab] fp32 logits, or before the last stage [num_tokens, hidden] activations.

        The batch's keys and values are written to `caches`.
        """
        ops, x = self._ops, batch.hidden
        if self._shard.has_embedding:
            x = _summed(ops, ops.embed(batch.token_ids, self._embedding, self._shard.vocab.start), self._all_reduce)
            for step in self._embedding_steps:
                x = ops.prepare(x, step)
            x = self._positions.add_to(x, batch.positions)
        assert x is not None
        angles = self._positions.angles(batch.positions)
        for block, cache in zip(self._blocks, caches, strict=True):
            x = block(x, angles, cache, batch)
        if not self._shard.has_head:
            return x
        x = self._final_norm(ops.logit_rows(x, batch))
        return ops.linear(ops.prepare(x, self._head_transform) if self._head_transform else x, self._head, float32=True)
