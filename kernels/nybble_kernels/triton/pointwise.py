"""The elementwise kernels: activation functions and rotary position embedding."""

# Reference: ReferenceBackend.activate and ReferenceBackend.rotate. Both compute in fp32 and round once.
#
# Layout: x and times [M, width] with any row stride; angles [M, 2F] fp32; y [M, width].
# Work: one program owns BLOCK columns of a row.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Activation
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton.numerics import narrow

_BLOCK = 1024


@triton.jit
def activation(x, KIND: tl.constexpr):
    """The activation function of fp32 values."""
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    return y


@triton.jit
def _activate(x_ptr, times_ptr, y_ptr, width, stride_x, stride_times, KIND: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride_x + i, i < width, other=0.0).to(tl.float32)
    y = activation(x, KIND)
    if times_ptr is not None:
        y *= tl.load(times_ptr + row * stride_times + i, i < width, other=0.0).to(tl.float32)
    tl.store(y_ptr + row * width + i, narrow(y, y_ptr.dtype.element_ty), i < width)


@triton.jit
def _rotate(x_ptr, angles_ptr, y_ptr, width, stride_x, head_dim, F, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel = i % head_dim
    first = channel < F  # of its pair
    turns = (channel < 2 * F) & (i < width)
    x_ptr += row * stride_x + i
    x = tl.load(x_ptr, i < width, other=0.0).to(tl.float32)
    partner = tl.load(x_ptr + tl.where(first, F, -F), turns, other=0.0).to(tl.float32)
    angles_ptr += row * 2 * F + tl.where(first, channel, channel - F)
    cos = tl.load(angles_ptr, turns, other=1.0)
    sin = tl.load(angles_ptr + F, turns, other=0.0)
    y = x * cos + tl.where(first, -partner, partner) * sin
    tl.store(y_ptr + row * width + i, narrow(y, y_ptr.dtype.element_ty), i < width)


def activate(x: Tensor, kind: Activation, times: Tensor | None) -> Tensor:
    """As `Backend.activate`, for tensors with adjacent columns."""
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if y.numel() > 0:
        _activate[len(x), ceil_div(x.shape[1], _BLOCK)](
            x, times, y, x.shape[1], x.stride(0), 0 if times is None else times.stride(0),
            KIND=kind, BLOCK=_BLOCK, enable_fp_fusion=True,
        )  # fmt: skip
    return y


def rotate(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    """As `Backend.rotate`, for x with adjacent columns and contiguous angles."""
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if y.numel() > 0:
        _rotate[len(x), ceil_div(x.shape[1], _BLOCK)](
            x, angles, y, x.shape[1], x.stride(0), head_dim, angles.shape[1] // 2, BLOCK=_BLOCK, enable_fp_fusion=True
        )
    return y
