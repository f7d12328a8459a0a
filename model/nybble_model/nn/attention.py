"""Attention over a paged KV cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.norm import NormSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm, SplitNorm
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.rotary import RotaryAngles
from nybble_model.nn.weights import ModelWeights


class Attention:
    """The mixer of an `AttentionSpec`. It writes the step's keys and values to its cache, unless it shares one."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: AttentionSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        self._cache_name = spec.state.name
        self._cache_group = weights.layout.spec.cache_groups.index(spec.state.group)
        self._has_readers = spec.name in weights.layout.spec.shared_states

        def load_norm(norm: NormSpec | None, *, of_kv: bool) -> Norm | SplitNorm:
            if norm is None or not spec.has_wide_norms or group.rank.size == 1:
                return Norm(ops, weights, norm)
            return SplitNorm(ops, weights, norm, replace(spec.heads, of_kv=of_kv), group)

        self._query_norm = load_norm(spec.query_norm, of_kv=False)
        self._key_norm = load_norm(spec.key_norm, of_kv=True)
        self._value_norm = load_norm(spec.value_norm, of_kv=True)
        self.nbytes = self._query_norm.nbytes + self._key_norm.nbytes + self._value_norm.nbytes
        self._angles = None if spec.rotary is None else RotaryAngles(ops, spec.rotary)
        self._sinks = None
        if spec.sinks is not None:
            own_heads, _ = spec.heads.heads(group.rank.size, group.rank.index)
            sinks = weights.vectors[spec.sinks].read()[own_heads.start : own_heads.stop]
            self._sinks = sinks.to(ops.device, torch.float32)
            self.nbytes += self._sinks.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        ops, spec = self._ops, self._spec
        angles = None if self._angles is None else self._angles(context)
        q, *keys_and_values = project(spec.sites[0], SiteInput(x))  # each [num_tokens, heads * head_dim]
        gate = keys_and_values.pop(0) if spec.has_gate else None
        q = self._scaled_by_position(self._clipped(self._query_norm(q)), context)
        k: Tensor | None
        v: Tensor | None
        if keys_and_values:
            k = self._clipped(self._key_norm(keys_and_values[0]))
            v = self._clipped(self._value_norm(keys_and_values[-1]))
            q = self._rotated(q, angles)  # last, since a back end may fuse both rotations with the cache's write
            k = self._rotated(k, angles)
            if self._has_readers:
                context.shared_kv[spec.name] = k, v
        else:
            q = self._rotated(q, angles)
            k, v = context.unwritten_kv.pop(self._cache_name, (None, None))
        mixed = ops.attention(
            q,
            k,
            v,
            context.pages(self._cache_name),
            context.batch,
            group=self._cache_group,
            scale=spec.score_scale,
            window=spec.window,
            sinks=self._sinks,
            soft_cap=spec.score_cap,
        )
        return SiteInput(mixed if gate is None else ops.activate(gate, "sigmoid", mixed))

    def _clipped(self, x: Tensor) -> Tensor:
        return x if self._spec.clip is None else self._ops.clamp(x, self._spec.clip)

    def _scaled_by_position(self, q: Tensor, context: StepContext) -> Tensor:
        scaling = self._spec.query_scaling
        if scaling is None:
            return q
        return self._ops.scale_by_position(q, context.batch.positions, beta=scaling.beta, period=scaling.period)

    def _rotated(self, x: Tensor, angles: Tensor | None) -> Tensor:
        return x if angles is None else self._ops.rotate(x, angles, self._spec.heads.head_dim)
