"""The causal convolution inside a delta net or a gated short convolution."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.state import ConvState
from nybble_model.nn.context import StepContext
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.sharding import TensorRank


class Convolution:
    """A tensor rank's channels of a depthwise convolution."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: ConvState, rank: TensorRank) -> None:
        self._ops = ops
        self._name = spec.name
        by_part = weights.vectors[spec.weight].read()[:, 0].split([part.width for part in spec.parts])
        cuts = [part.cut(rank.size, rank.index) for part in spec.parts]
        own = torch.cat([taps[cut.start : cut.stop] for taps, cut in zip(by_part, cuts, strict=True)])
        self._taps = own.T.to(ops.device, torch.float32).contiguous()
        self.nbytes = self._taps.nbytes

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self._ops.causal_conv(x, self._taps, context.slots(self._name), context.batch)
