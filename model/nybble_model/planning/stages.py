"""Shares the layers out among pipeline stages, by their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from nybble_kernels.transform import InputTransform
from nybble_model.architecture.layout import Role
from nybble_model.planning.sharding import Shard, cut_inputs, sort_inputs, span
from nybble_model.planning.sizes import SizedModel


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightSizes:
    """The bytes that one tensor rank would hold of each part of the model."""

    layers: list[int]  # running total: layers[n] is the bytes of the first n
    embedding: int
    head: int
    shared: int  # of those two, held once by a stage that has both

    def of(self, first: int, last: int, *, has_embedding: bool, has_head: bool) -> int:
        ends = has_embedding * self.embedding + has_head * self.head - (has_embedding and has_head) * self.shared
        return self.layers[last] - self.layers[first] + ends


def weight_sizes(model: SizedModel, shard: Shard, element_bytes: int) -> WeightSizes:
    """`element_bytes` is the most that the back end keeps for a dense weight."""
    spec, layout = model.layout.spec, model.layout

    def stored(module: str) -> int:
        matrix = model.matrices[module]
        # Only a dense matrix can be cut at every column, and only a dense one is narrowed at load.
        return min(matrix.nbytes, math.prod(matrix.shape) * element_bytes) if matrix.column_step == 1 else matrix.nbytes

    def by_inputs(layer: int, role: Role, inputs: slice) -> float:
        (module,) = layout.linears(layer, role)
        matrix = sort_inputs(model.matrices[module])[1] if role == "down" else model.matrices[module]
        width = (matrix.transform or InputTransform()).width(matrix.shape[1])
        return stored(module) * len(range(width)[cut_inputs(matrix, inputs)[0]]) / width

    def block(layer: int) -> int:
        heads = (len(shard.heads) + 2 * len(shard.kv_heads)) / (spec.num_attention_heads + 2 * spec.num_key_value_heads)
        return round(
            sum(map(stored, layout.linears(layer, "qkv"))) * heads
            + sum(map(stored, layout.linears(layer, "up"))) * len(shard.mlp) / spec.intermediate_size
            + by_inputs(layer, "out", span(shard.heads, spec.head_dim))
            + by_inputs(layer, "down", span(shard.mlp))
            + 4 * sum(layout.vectors(layer).values())
        )

    embedding, head = (
        stored(name) * len(shard.vocab) // spec.vocab_size for name in (layout.names.embedding, layout.head)
    )
    return WeightSizes(
        layers=[0, *accumulate(map(block, range(spec.num_layers)))],
        embedding=embedding + (stored(layout.names.position_embedding) if layout.names.position_embedding else 0),
        head=head,
        shared=head * spec.tie_word_embeddings,
    )


def balance_stages(sizes: Sequence[WeightSizes], free_bytes: Sequence[int]) -> list[int]:
    """The layer boundaries that leave the fullest device least full. `sizes` is by tensor rank, `free_bytes` by rank.

    The first and last stage may get no layer, when the embedding or the head is load enough.
    """
    num_layers, num_stages = len(sizes[0].layers) - 1, len(free_bytes) // len(sizes)

    @cache
    def best(stage: int, first: int) -> tuple[list[float], list[int]]:
        """From this stage on: how full each is, fullest first, and where each ends."""
        is_last = stage == num_stages - 1
        free = free_bytes[stage * len(sizes) :]
        options = []
        for last in [num_layers] if is_last else range(first + (stage > 0), num_layers - (num_stages - stage - 2) + 1):
            held = (size.of(first, last, has_embedding=stage == 0, has_head=is_last) for size in sizes)
            fullness = max(nbytes / max(1, room) for nbytes, room in zip(held, free, strict=False))
            later, ends = ([], []) if is_last else best(stage + 1, last)
            options.append((sorted([fullness, *later], reverse=True), [last, *ends]))
        return min(options)

    return [0, *best(0, 0)[1]]
