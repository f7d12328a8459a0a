"""A mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Backend, ClampedSwiglu
from nybble_kernels.routing import Routing
from nybble_model.architecture.experts import ClampedSwigluSpec, ExpertsSpec, RouterSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights


class MixtureOfExperts:
    """The mixer of an `ExpertsSpec`. Every tensor rank runs the whole router, and its own channels of each expert."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: ExpertsSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        self._router_norm = Norm(ops, weights, spec.router_norm)
        self._input_norm = Norm(ops, weights, spec.input_norm)
        self._routing = read_routing(weights, spec.router).to(ops.device)
        self._activation = _kernel_activation(spec)
        self.nbytes = self._router_norm.nbytes + self._input_norm.nbytes + self._routing.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        router, widening, _ = self._spec.sites
        (logits,) = project(router, SiteInput(self._router_norm(x)))
        routes = context.routes
        if routes is None:
            routes = self._ops.route(logits, self._routing)
        gate, up = project(widening, SiteInput(self._input_norm(x), routes))  # each [num_tokens, top_k * channels]
        return SiteInput(self._ops.activate(gate, self._activation, up), routes)


def _kernel_activation(spec: ExpertsSpec) -> Activation | ClampedSwiglu:
    if isinstance(spec.activation, ClampedSwigluSpec):
        return ClampedSwiglu(alpha=spec.activation.alpha, limit=spec.activation.limit)
    return spec.activation


def read_routing(weights: ModelWeights, router: RouterSpec) -> Routing:
    """The kernels' rule for a router, with its vectors on the host."""

    def read(name: str | None) -> Tensor | None:
        return None if name is None else weights.vectors[name].read().to(torch.float32)

    return Routing(
        scoring=router.scoring,
        top_k=router.top_k,
        normalize=router.normalize,
        scale=router.scale,
        num_groups=router.num_groups,
        top_groups=router.top_groups,
        selection_bias=read(router.selection_bias),
        expert_scales=read(router.expert_scales),
    )
