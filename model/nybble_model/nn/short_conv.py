"""A gated short convolution."""

from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.short_conv import ShortConvSpec
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.convolution import Convolution
from nybble_model.nn.mixer import Project
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights


class ShortConv:
    """The mixer of a `ShortConvSpec`."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: ShortConvSpec, group: TensorGroup) -> None:
        self._ops = ops
        self._spec = spec
        self._conv = Convolution(ops, weights, spec.conv, group.rank)
        self.nbytes = self._conv.nbytes

    def __call__(self, x: Tensor, project: Project, context: StepContext) -> SiteInput:
        b, c, values = project(self._spec.sites[0], SiteInput(x))
        convolved = self._conv(self._ops.multiply(b, values), context)
        return SiteInput(self._ops.multiply(c, convolved))
