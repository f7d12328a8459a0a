"""RMSNorm and LayerNorm in one pass, which can include the residual sum before them."""

# y = norm(x), or sum = residual + factor * x and y = norm(sum). Reference: ReferenceBackend.norm.
# The product and the sum are each rounded to the activations' dtype, as the separate ops would round them.
#
# Layout: x and residual [M, runs * WIDTH] with any row stride; weight and bias [WIDTH] fp32; sum and y contiguous.
# Work: one program holds BLOCK_RUNS runs of a row in registers: the whole row, or several heads.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import ptx
from nybble_kernels.triton.numerics import narrow

_MIN_BLOCK = 1024


@triton.jit(do_not_specialize=["num_runs"])
def _norm(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, sum_ptr, y_ptr, num_runs, width, stride_x, stride_residual, factor, eps,
    CENTER: tl.constexpr, BLOCK_RUNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    live = (run < num_runs) & (i < width)
    x = tl.load(x_ptr + row * stride_x + run * width + i, live, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * stride_residual + run * width + i, live, other=0.0).to(tl.float32)
        scaled = narrow(x * factor, DTYPE).to(tl.float32)
        total = narrow(residual + scaled, DTYPE)
        tl.store(sum_ptr + (row * num_runs + run) * width + i, total, live)
        x = total.to(tl.float32)
    if CENTER:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    mean_square = tl.sum(x * x, 1, keep_dims=True) / width
    y = x * tl.rsqrt(mean_square + eps) * tl.load(weight_ptr + i, i < width, other=0.0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + i, i < width, other=0.0)
    tl.store(y_ptr + (row * num_runs + run) * width + i, narrow(y, DTYPE), live)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
    """As `Backend.norm`, for x with adjacent columns."""
    return _launch(x, 1.0, None, None, weight, bias, eps, center)


def add_norm(
    x: Tensor, factor: float, residual: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool
) -> tuple[Tensor, Tensor]:
    """residual + factor * x, and the norm of that sum. Both inputs have adjacent columns."""
    total = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return total, _launch(x, factor, residual, total, weight, bias, eps, center)


def _launch(
    x: Tensor,
    factor: float,
    residual: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
) -> Tensor:
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if y.numel() == 0:
        return y
    width = len(weight)
    num_runs = x.shape[1] // width
    stride_residual = 0 if residual is None else residual.stride(0)
    block = triton.next_power_of_2(width)
    block_runs = max(1, _MIN_BLOCK // block)
    # A wide row would spill a few bytes on sm_89. 16 warps can have 128 registers each.
    registers = ptx.register_limit(128) if block >= 8192 else {}
    _norm[len(x), ceil_div(num_runs, block_runs)](
        x, residual, weight, bias, total, y, num_runs, width, x.stride(0), stride_residual, float(factor), float(eps),
        CENTER=center, BLOCK_RUNS=block_runs, BLOCK=block,
        num_warps=min(16, max(4, block // 512)), enable_fp_fusion=True, **registers,
    )  # fmt: skip
    return y
