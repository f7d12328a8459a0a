"""Attention over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.attention import AttentionSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm
from nybble_model.nn.weights import ModelWeights


class Attention:
    """The mixer of an `AttentionSpec`. It writes the step's keys and values to its cache."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: AttentionSpec) -> None:
        self._ops = ops
        self._spec = spec
        self._group = weights.layout.spec.cache_groups.index(spec.state.group)
        self._query_norm = Norm(ops, weights, spec.query_norm)
        self._key_norm = Norm(ops, weights, spec.key_norm)
        if spec.rotary is not None:
            self._frequencies = torch.tensor(spec.rotary.frequencies, device=ops.device)
        self.nbytes = self._query_norm.nbytes + self._key_norm.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        ops, spec = self._ops, self._spec
        angles = self._angles(context)
        q, k, v = project(spec.sites[0], SiteInput(x))  # each [num_tokens, heads * head_dim]
        q = self._query_norm(q)
        k = self._key_norm(k)
        if angles is not None:
            q = ops.rotate(q, angles, spec.heads.head_dim)
            k = ops.rotate(k, angles, spec.heads.head_dim)
        cache = context.caches[spec.name]
        attended = ops.attention(
            q, k, v, cache, context.batch, group=self._group, scale=spec.score_scale, window=spec.window
        )
        return SiteInput(attended)

    def _angles(self, context: StepContext) -> Tensor | None:
        rotary = self._spec.rotary
        if rotary is None:
            return None
        if rotary not in context.angles:
            context.angles[rotary] = self._ops.rotary_angles(context.batch.positions, self._frequencies, rotary.gain)
        return context.angles[rotary]
