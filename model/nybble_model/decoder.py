"""The one decoder, for every family and back end, in calibration as in serving.

The forward methods compute only with the back end's ops, so that it can record them once and replay them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.batch import Batch
from nybble_kernels.weights import Weight
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.lazy import ALL
from nybble_model.layers import Norm, Piece, Positions, Projection
from nybble_model.layout import ROLES, Role
from nybble_model.sharding import Shard, span


class Block:
    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, layer: int, shard: Shard) -> None:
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
        attended = self._ops.add(x, self._attention(self.attention_norm(x), angles, cache, batch))
        mlp_input = x if self._checkpoint.spec.parallel_residual else attended
        return self._ops.add(attended, self._mlp(self.mlp_norm(mlp_input)))

    def _attention(self, x: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch) -> Tensor:
        ops, spec = self._ops, self._checkpoint.spec
        q, k, v = self.projections["qkv"](x)
        if self._qk_norms:
            q, k = self._qk_norms[0](q), self._qk_norms[1](k)
        if angles is not None:
            q, k = ops.rotate(q, angles, spec.head_dim), ops.rotate(k, angles, spec.head_dim)
        scale, window = spec.attention_scales[self._layer], spec.sliding_windows[self._layer]
        return self.projections["out"](ops.attention(q, k, v, cache, batch, scale=scale, window=window))[0]

    def _mlp(self, x: Tensor) -> Tensor:
        gate, *up = self.projections["up"](x)
        return self.projections["down"](self._ops.activate(gate, self._checkpoint.spec.activation, *up))[0]

    def load_projection(self, role: Role, replacements: Mapping[str, Weight] | None = None) -> Projection:
        """This shard's part of the role's weights: the checkpoint's, or whole matrices from `replacements`."""
        checkpoint, shard = self._checkpoint, self._shard
        spec, modules = checkpoint.spec, checkpoint.layout.linears(self._layer, role)

        def piece(module: str, rows: slice = ALL, columns: slice = ALL) -> Piece:
            weight = (
                replacements[module].rows(rows) if replacements else checkpoint.matrices[module].read(rows, columns)
            )
            bias = checkpoint.vectors.get(f"{module}.bias")
            return Piece(weight, bias.read(rows) if bias else None)

        q, kv = span(shard.heads, spec.head_dim), span(shard.kv_heads, spec.head_dim)
        if role == "up":
            pieces = [piece(module, span(shard.mlp)) for module in modules]
        elif role != "qkv":
            pieces = [piece(modules[0], columns=q if role == "out" else span(shard.mlp))]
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
    return [Piece(fused.weight.rows(rows), None if fused.bias is None else fused.bias[rows]) for rows in by_part]


class Decoder:
    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, shard: Shard) -> None:
        self._ops, self._shard, self.spec = ops, shard, checkpoint.spec
        names, vocab = checkpoint.layout.names, span(shard.vocab)
        # The largest matrices go first, so that their temporary copies come while little else is resident.
        self._embedding = self._head = ops.load(checkpoint.matrices[names.embedding].read(vocab))
        self.nbytes: int = self._embedding.nbytes
        if not self.spec.tie_word_embeddings:
            self._head = ops.load(checkpoint.matrices[names.head].read(vocab))
            self.nbytes += self._head.nbytes
        self._positions = Positions(ops, checkpoint)
        self._blocks = [Block(ops, checkpoint, layer, shard) for layer in shard.layers]
        self._final_norm = Norm(ops, checkpoint, names.final_norm)
        self.nbytes += self._positions.nbytes + self._final_norm.nbytes + sum(block.nbytes for block in self._blocks)

    def new_kv_caches(self, num_blocks: int) -> list[KVCache]:
        return [self._ops.new_kv_cache(num_blocks, len(self._shard.kv_heads), self.spec.head_dim) for _ in self._blocks]

    def __call__(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        """[num_logits, vocab] fp32 logits. The batch's keys and values are written to `caches`."""
        ops = self._ops
        x = self._positions.add_to(ops.embed(batch.token_ids, self._embedding), batch.positions)
        angles = self._positions.angles(batch.positions)
        for block, cache in zip(self._blocks, caches, strict=True):
            x = block(x, angles, cache, batch)
        return ops.linear(self._final_norm(ops.logit_rows(x, batch)), self._head, float32=True)
