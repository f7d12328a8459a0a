"""RMSNorm and LayerNorm in one pass, which can include the residual sum before and the input transform after."""

# sum = residual + factor * x, and y = transform(norm(sum)). Reference: ReferenceBackend.norm.
# Each of those steps is rounded to the activations' dtype, as the separate ops would round it.
#
# Layout: x and residual [M, runs * WIDTH] with any row stride, x perhaps in splits; weight and bias [WIDTH] fp32;
# sum and y contiguous.
# Work: one program holds BLOCK_RUNS runs of a row in registers: the whole row, or several heads.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import overlap, ptx, splits
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.splits import load_activations
from nybble_kernels.triton.transform import scale_and_rotate, transform_arguments

_MIN_BLOCK = 1024
_COLUMNS_PER_WARP = 256


class Residual(NamedTuple):
    """What is added to x before the norm, and the factor that x gets first."""

    values: Tensor
    factor: float


@triton.jit(do_not_specialize=["num_runs"])
def _norm(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, scale_ptr, sum_ptr, y_ptr,
    num_runs, width, stride_x, split_x, stride_residual, factor, eps,
    SPLITS: tl.constexpr, CENTER: tl.constexpr, HADAMARD: tl.constexpr, BLOCK_RUNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    flat = tl.arange(0, BLOCK_RUNS * BLOCK)
    run = tl.program_id(1) * BLOCK_RUNS + flat // BLOCK
    i = flat % BLOCK
    live = (run < num_runs) & (i < width)
    overlap.prefetch_vector(weight_ptr, width)
    if scale_ptr is not None:
        overlap.prefetch_vector(scale_ptr, width)
    overlap.wait_for_inputs()

    x = load_activations(x_ptr + row * stride_x + run * width + i, live, split_x, SPLITS, DTYPE)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * stride_residual + run * width + i, live, other=0.0).to(tl.float32)
        scaled = narrow(x * factor, DTYPE).to(tl.float32)
        total = narrow(residual + scaled, DTYPE)
        tl.store(sum_ptr + (row * num_runs + run) * width + i, total, live)
        x = total.to(tl.float32)
    if CENTER:
        x = tl.where(live, x - _sum_of_run(x, BLOCK) / width, 0.0)
    mean_square = _sum_of_run(x * x, BLOCK) / width
    y = x * tl.rsqrt(mean_square + eps) * tl.load(weight_ptr + i, i < width, other=0.0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + i, i < width, other=0.0)
    y = scale_and_rotate(narrow(y, DTYPE).to(tl.float32), scale_ptr, i, width, HADAMARD)
    tl.store(y_ptr + (row * num_runs + run) * width + i, narrow(y, DTYPE), live)


@triton.jit
def _sum_of_run(x, BLOCK: tl.constexpr):
    """For each element, the sum of the run of BLOCK elements that it lies in."""
    runs = tl.reshape(x, (x.shape[0] // BLOCK, BLOCK))
    return tl.reshape(tl.broadcast_to(tl.sum(runs, 1, keep_dims=True), runs.shape), x.shape)


def can_transform(op: ops.Norm, transform: InputTransform) -> bool:
    """Whether the kernel can apply that transform after that norm. It holds one run, in the order of its columns."""
    return transform.gather is None and len(op.weight) == op.out.shape[1]


def norm(x: Tensor, op: ops.Norm, residual: Residual | None, transform: InputTransform | None) -> tuple[Tensor, ...]:
    """The norm that `op` describes, of x in place of `op.x`. With a residual, the sum comes before it in the result."""
    y = torch.empty(x.shape[:2], dtype=op.out.dtype, device=x.device)
    total = None if residual is None else torch.empty(y.shape, dtype=y.dtype, device=y.device)
    results = (y,) if total is None else (total, y)
    if y.numel() == 0:
        return results
    added, factor = residual or (None, 1.0)
    _, scale, hadamard = transform_arguments(transform)
    width = len(op.weight)
    num_runs = x.shape[1] // width
    block = triton.next_power_of_2(width)
    block_runs = max(1, _MIN_BLOCK // block)
    # A wide row would spill a few bytes on sm_89. 16 warps can have 128 registers each.
    registers = ptx.register_limit(128) if block >= 8192 else {}
    _norm[len(x), ceil_div(num_runs, block_runs)](
        x, added, op.weight, op.bias, scale, total, y,
        num_runs, width, *splits.strides(x), splits.strides(added)[0], float(factor), float(op.eps),
        SPLITS=splits.count(x), CENTER=op.center, HADAMARD=hadamard, BLOCK_RUNS=block_runs, BLOCK=block,
        num_warps=min(16, max(4, block // _COLUMNS_PER_WARP)), **overlap.launch_options(), **registers,
    )  # fmt: skip
    return results
