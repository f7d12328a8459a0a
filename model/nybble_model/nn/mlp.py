"""The feed-forward network, with or without a gate."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.mlp import MlpSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.mixer import Project
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights


class Mlp:
    """The mixer of an `MlpSpec`."""

    nbytes = 0

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: MlpSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        outputs = project(self._spec.sites[0], SiteInput(x))
        if self._spec.gate is None:
            return SiteInput(self._ops.activate(outputs[0], self._spec.activation))
        gate, up = outputs
        return SiteInput(self._ops.activate(gate, self._spec.activation, up))
