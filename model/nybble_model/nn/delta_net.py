"""A gated delta net."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.convolution import Convolution
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights


class DeltaNet:
    """The mixer of a `DeltaNetSpec`. A tensor rank has some of the value heads, and the key heads that they read."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: DeltaNetSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        self._conv = Convolution(ops, weights, spec.conv, group.rank)
        self._norm = Norm(ops, weights, spec.norm)
        own_heads, _ = spec.value_heads.heads(group.rank.size, group.rank.index)

        def read(name: str) -> Tensor:
            return weights.vectors[name].read()[own_heads.start : own_heads.stop].to(ops.device, torch.float32)

        self._decay_rates = read(spec.log_decay_rates).exp()
        self._dt_bias = read(spec.dt_bias)
        self.nbytes = self._conv.nbytes + self._norm.nbytes + self._decay_rates.nbytes + self._dt_bias.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        ops, spec = self._ops, self._spec
        wide, gates, _ = spec.sites
        *qkv, z = project(wide, SiteInput(x))
        b, a = project(gates, SiteInput(x))  # each [num_tokens, value heads] fp32
        convolved = ops.activate(self._conv(reduce(ops.concat, qkv), context), spec.activation)
        q, k, v = convolved.split([part.shape[1] for part in qkv], dim=1)
        slots = context.slots(spec.name)
        mixed = ops.delta_rule(
            q, k, v, a, b, self._decay_rates, self._dt_bias, slots, context.batch, key_dim=spec.key_dim
        )
        return SiteInput(ops.activate(z, "silu", self._norm(mixed)))
