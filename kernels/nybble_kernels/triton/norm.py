"""RMSNorm and LayerNorm in one pass."""

# Reference: TorchOps.norm.
#
# Layout: x [M, runs * WIDTH] with any row stride; weight and bias [WIDTH] fp32; y like x, contiguous.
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
    x_ptr, weight_ptr, bias_ptr, y_ptr, num_runs, width, stride_x, eps,
    CENTER: tl.constexpr, BLOCK_RUNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    live = (run < num_runs) & (i < width)
    x = tl.load(x_ptr + row * stride_x + run * width + i, live, other=0.0).to(tl.float32)
    if CENTER:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps) * tl.load(weight_ptr + i, i < width, other=0.0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + i, i < width, other=0.0)
    tl.store(y_ptr + (row * num_runs + run) * width + i, narrow(y, y_ptr.dtype.element_ty), live)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
    """As `Backend.norm`, for x with adjacent columns."""
    num_runs, rest = divmod(x.shape[1], len(weight))
    assert rest == 0
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    block = triton.next_power_of_2(len(weight))
    block_runs = max(1, _MIN_BLOCK // block)
    # A wide row would spill a few bytes on sm_89. 16 warps can have 128 registers each.
    registers = ptx.register_limit(128) if block >= 8192 else {}
    if y.numel() > 0:
        _norm[len(x), ceil_div(num_runs, block_runs)](
            x, weight, bias, y, num_runs, len(weight), x.stride(0), float(eps),
            CENTER=center, BLOCK_RUNS=block_runs, BLOCK=block,
            num_warps=min(16, max(4, block // 512)), enable_fp_fusion=True, **registers,
        )  # fmt: skip
    return y
