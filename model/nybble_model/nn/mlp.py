"""The feed-forward network, with or without a gate."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.routing import Routing
from nybble_model.architecture.mlp import MlpSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights

# Weights a token by the sigmoid of its one logit.
_ONE_EXPERT = Routing(scoring="sigmoid", top_k=1, normalize=False)


class Mlp:
    """The mixer of an `MlpSpec`."""

    nbytes = 0

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: MlpSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        ops, spec = self._ops, self._spec
        outputs = project(spec.sites[0], SiteInput(x))
        inner = ops.activate(outputs[0], spec.activation, None if spec.gate is None else outputs[1])
        if spec.output_gate is not None:  # the down projection is linear, so its input may be weighted instead
            (logit,) = project(spec.sites[1], SiteInput(x))
            inner = ops.combine(inner, ops.route(logit, _ONE_EXPERT))
        return SiteInput(inner)
