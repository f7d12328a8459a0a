"""The small ops that only some families have, and that are fused with nothing."""

# Reference: the methods of ReferenceBackend. Each computes in fp32 and rounds once.
#
# Layout: x and `other` [M, any] with any row stride, though positions are [M]; y [M, N] contiguous.
# Work: one program owns BLOCK columns of a row, or for a mean square the whole row.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap
from nybble_kernels.triton.numerics import clamp, narrow, tanh

Elementwise = ops.ScaleByPosition | ops.Clamp | ops.SoftCap | ops.Concat | ops.SplitNorm | ops.Multiply

_BLOCK = 1024


@triton.jit(do_not_specialize=["stride_other", "count"], do_not_specialize_on_alignment=["other_ptr"])
def _elementwise(
    x_ptr, other_ptr, weight_ptr, y_ptr, N, x_width, stride_x, stride_other, count, number,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride_x + n, n < x_width, other=0.0).to(tl.float32)
    if other_ptr is not None:
        other_ptr += row * stride_other

    if KIND == "scale_by_position":
        periods = tl.maximum(tl.load(other_ptr), 0) // count  # padding has a negative position
        y = x * (1 + number * tl.log(1 + periods.to(tl.float32)))
    elif KIND == "clamp":
        y = clamp(x, number)
    elif KIND == "soft_cap":
        y = number * tanh(x / number)
    elif KIND == "multiply":
        y = x * tl.load(other_ptr + n, n < N, other=0.0).to(tl.float32)
    elif KIND == "concat":
        second = tl.load(other_ptr + n - x_width, (n >= x_width) & (n < N), other=0.0).to(tl.float32)
        y = tl.where(n < x_width, x, second)
    else:
        tl.static_assert(KIND == "split_norm")
        y = x * tl.rsqrt(tl.load(other_ptr) + number) * tl.load(weight_ptr + n, n < N, other=0.0)
    tl.store(y_ptr + row * N + n, narrow(y, y_ptr.dtype.element_ty), n < N)


def elementwise(op: Elementwise) -> Tensor:
    """The result of an op whose arguments are real."""
    match op:
        case ops.ScaleByPosition():
            return _launch(op, "scale_by_position", other=op.positions[:, None], count=op.period, number=op.beta)
        case ops.Clamp():
            return _launch(op, "clamp", number=op.limit)
        case ops.SoftCap():
            return _launch(op, "soft_cap", number=op.cap)
        case ops.Multiply():
            return _launch(op, "multiply", other=op.y)
        case ops.Concat():
            return _launch(op, "concat", other=op.y)
        case ops.SplitNorm():
            return _launch(op, "split_norm", other=op.mean_square, weight=op.weight.contiguous(), number=op.eps)


def _launch(
    op: Elementwise,
    kind: str,
    *,
    other: Tensor | None = None,
    weight: Tensor | None = None,
    count: int = 1,
    number: float = 0.0,
) -> Tensor:
    x, N = with_adjacent_columns(op.x), op.out.shape[1]
    other = None if other is None else with_adjacent_columns(other)
    y = torch.empty((len(x), N), dtype=op.out.dtype, device=x.device)
    if y.numel() > 0:
        _elementwise[len(x), ceil_div(N, _BLOCK)](
            x, other, weight, y, N, x.shape[1], x.stride(0), 0 if other is None else other.stride(0),
            count, float(number), KIND=kind, BLOCK=_BLOCK, **overlap.launch_options(),
        )  # fmt: skip
    return y


@triton.jit
def _mean_square(x_ptr, y_ptr, N, stride_x, full_width, BLOCK: tl.constexpr):
    overlap.wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        n = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * stride_x + n, n < N, other=0.0).to(tl.float32)
        squares += x * x
    tl.store(y_ptr + row, tl.sum(squares) / full_width)


def mean_square(x: Tensor, full_width: int) -> Tensor:
    """As `Backend.mean_square`, for x with adjacent columns."""
    y = torch.empty((len(x), 1), dtype=torch.float32, device=x.device)
    if len(x) > 0:
        _mean_square[(len(x),)](
            x, y, x.shape[1], x.stride(0), float(full_width), BLOCK=_BLOCK, **overlap.launch_options()
        )
    return y


def with_adjacent_columns(x: Tensor) -> Tensor:
    """Kernels take a row stride but no column stride."""
    return x if x.stride(1) == 1 else x.contiguous()
