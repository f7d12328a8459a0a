"""RMSNorm and LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.norm import NormSpec
from nybble_model.nn.weights import ModelWeights


def read_norm(weights: ModelWeights, spec: NormSpec) -> tuple[Tensor, Tensor | None]:
    """The norm's weight and bias in fp32, with its offset and gain folded in. 16 bits would round the offset."""
    weight = weights.vectors[f"{spec.module}.weight"].read().to(torch.float32)
    weight = (weight + spec.offset) * spec.gain
    if not spec.center:
        return weight, None
    bias = weights.vectors[f"{spec.module}.bias"].read().to(torch.float32)
    return weight, bias * spec.gain


class Norm:
    """A normalization on a device. With no spec it passes its input through."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: NormSpec | None) -> None:
        self._ops = ops
        self._spec = spec
        self.nbytes = 0
        if spec is not None:
            weight, bias = read_norm(weights, spec)
            self._weight = weight.to(ops.device)
            self._bias = None if bias is None else bias.to(ops.device)
            self.nbytes = weight.nbytes * len(spec.vectors)

    def __call__(self, x: Tensor) -> Tensor:
        if self._spec is None:
            return x
        return self._ops.norm(x, self._weight, self._bias, eps=self._spec.eps, center=self._spec.center)
