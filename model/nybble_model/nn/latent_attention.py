"""Latent attention in its absorbed form, which never makes a key or a value.

A head's key is W_k c and its value W_v c, for a token's latent c. Since q . (W_k c) = (W_k^T q) . c, the query is taken
into the latent's space instead. The head attends over the latents, and W_v is applied once, to the result.
Prompts take this form too, so that a token gets the same bits however it is computed.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.weights import DenseWeight
from nybble_model.architecture.latent_attention import LatentAttentionSpec
from nybble_model.formats.dequantized import Dequantized
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.rotary import RotaryAngles
from nybble_model.nn.weights import ModelWeights


class LatentAttention:
    """The mixer of a `LatentAttentionSpec`. Every tensor rank computes and caches the whole latent."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: LatentAttentionSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        self._cache_group = weights.layout.spec.cache_groups.index(spec.state.group)
        self._angles = RotaryAngles(ops, spec.rotary)
        self._query_norm = Norm(ops, weights, None if spec.query_bottleneck is None else spec.query_bottleneck.norm)
        self._latent_norm = Norm(ops, weights, spec.latent_norm)

        head_rows = spec.nope_dim + spec.value_dim
        own_rows = spec.heads(head_rows).cut(group.rank.size, group.rank.index)
        module = spec.expansion.module
        read_expansion = cache(partial(_read_dense, weights.matrices[module], own_rows, ops.dtype))

        def read_heads(heads: range, *, of_keys: bool) -> tuple[DenseWeight, None]:
            by_head = read_expansion().view(-1, head_rows, spec.latent_dim)[heads.start : heads.stop]
            matrices = by_head[:, : spec.nope_dim].mT if of_keys else by_head[:, spec.nope_dim :]
            return DenseWeight(matrices.flatten(0, 1).contiguous()), None

        load = partial(ops.load_named_experts, num_experts=len(own_rows) // head_rows, is_routed=False)
        self._to_latent = load(f"{module} (keys)", partial(read_heads, of_keys=True))
        self._from_latent = load(f"{module} (values)", partial(read_heads, of_keys=False))
        read_expansion.cache_clear()
        self.nbytes = self._query_norm.nbytes + self._latent_norm.nbytes
        self.nbytes += self._to_latent.nbytes + self._from_latent.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        ops, spec = self._ops, self._spec
        angles = self._angles(context)
        *queries, latent, k_rope = project(spec.sites[0], SiteInput(x))
        if spec.query_bottleneck is not None:
            queries = project(spec.sites[1], SiteInput(self._query_norm(queries[0])))
        q_nope, q_rope = queries
        mixed = ops.latent_attention(
            ops.head_linear(q_nope, self._to_latent),
            ops.rotate(q_rope, angles, spec.rope_dim),
            self._latent_norm(latent),
            ops.rotate(k_rope, angles, spec.rope_dim),
            context.pages(spec.name),
            context.batch,
            group=self._cache_group,
            scale=spec.score_scale,
        )
        return SiteInput(ops.head_linear(mixed, self._from_latent))


def _read_dense(matrix: LazyWeight, rows: range, dtype: torch.dtype) -> Tensor:
    """Some rows of a matrix. A packed one is expanded to `dtype`, since no kernel multiplies by its transpose."""
    index = slice(rows.start, rows.stop)
    weight = matrix.read(index)
    if isinstance(weight, DenseWeight) and matrix.transform is None:
        return weight.values
    return Dequantized(matrix, dtype).read(index).values
