"""RMSNorm and LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.splits import HeadSplit
from nybble_model.nn.parallel import TensorGroup
from nybble_model.nn.weights import ModelWeights


def read_norm(weights: ModelWeights, spec: NormSpec) -> tuple[Tensor, Tensor | None]:
    """The norm's weight and bias in fp32, with its offset and gain folded in. 16 bits would round the offset."""
    if spec.weight_field is None:
        weight = torch.ones(spec.width)
    else:
        weight = weights.vectors[f"{spec.module}.{spec.weight_field}"].read().to(torch.float32)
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


class SplitNorm:
    """One tensor rank's part of an RMSNorm across heads that the ranks share out."""

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, spec: NormSpec, heads: HeadSplit, group: TensorGroup
    ) -> None:
        assert not spec.center and spec.width == heads.width
        self._ops = ops
        self._eps = spec.eps
        self._group = group
        channels = heads.cut(group.rank.size, group.rank.index)
        weight, _ = read_norm(weights, spec)
        self._weight = weight[channels.start : channels.stop].to(ops.device, copy=True)
        # A KV head that several ranks keep must count once in their sum.
        num_copies = sum(heads.cut(group.rank.size, rank) == channels for rank in range(group.rank.size))
        self._divisor = spec.width * num_copies
        self.nbytes = self._weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        mean_square = self._group.sum(self._ops, self._ops.mean_square(x, self._divisor))
        return self._ops.split_norm(x, mean_square, self._weight, eps=self._eps)
