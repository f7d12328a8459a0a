"""A torch layer that multiplies by packed weights on our kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble_quantize.torch_modules.layer import PackedLayer
from nybble_quantize.torch_modules.matrix import PackedMatrix


class PackedLinear(PackedLayer):
    """A quantized stand-in for nn.Linear. It runs on the device of its input."""

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None, *, is_tied: bool = False) -> None:
        super().__init__(matrix, is_tied=is_tied)
        self.out_features, self.in_features = matrix.shape
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns what nn.Linear does."""
        if x.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, and its input is {list(x.shape)}.")
        y: Tensor = _Multiply.apply(x, self.matrix)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class _Multiply(torch.autograd.Function):
    """A packed matmul that lets gradients pass to its input, so that other layers can still be trained."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: PackedMatrix) -> Tensor:
        context.matrix = matrix
        return matrix.multiply(x).detach()  # not a view, which callers could not change in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.matrix.dense().to(gradients[0]), None
