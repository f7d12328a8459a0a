"""GPTQ's inner loop: rounds a block of input channels one after another, each making up for those before it."""

# Reference: `round_block` in nybble_quantize/methods/gptq.py, which takes several launches for each channel.
#
# Layout (fp32 unless stated; C is the block's channels, and N and G are the matrix's outputs and groups)
#   pending        [C, N]  the weights, which become their errors over their pivots
#   codes          [C, N]  uint8, written
#   upper          [C, C]  the block's part of the inverse Hessian's Cholesky factor, with any strides
#   groups         [C]     int64: each channel's group
#   scales, zeros  [G, N]
#
# Work: outputs are independent, so one program holds all C channels of BLOCK_N of them in registers.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.cache import cache_triton_binaries
from nybble_kernels.packing import ceil_div

_BLOCK_N = 16
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float no fraction, and ties go to even


@triton.jit(do_not_specialize=["C", "largest_code"], do_not_specialize_on_alignment=["upper_ptr", "groups_ptr"])
def _round_block(
    pending_ptr, codes_ptr, upper_ptr, groups_ptr, scales_ptr, zeros_ptr,
    C, N, stride_row, stride_column, largest_code, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    c = tl.arange(0, BLOCK_C)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live = (c < C) & (n < N)
    pending = tl.load(pending_ptr + c * N + n, live, other=0.0)
    for k in range(C):
        group = tl.load(groups_ptr + k)
        scale = tl.load(scales_ptr + group * N + n, n < N, other=1.0)
        zero = tl.load(zeros_ptr + group * N + n, n < N, other=0.0)
        weight = tl.sum(tl.where(c == k, pending, 0.0), 0, keep_dims=True)
        unrounded = tl.minimum(tl.maximum(zero + tl.div_rn(weight, scale), 0.0), largest_code)
        code = (unrounded + _ROUNDER) - _ROUNDER
        tl.store(codes_ptr + k * N + n, code.to(tl.uint8), n < N)

        row_ptr = upper_ptr + k * stride_row
        error = (weight - (code - zero) * scale) / tl.load(row_ptr + k * stride_column)
        shares = tl.load(row_ptr + c * stride_column, (c > k) & (c < C), other=0.0)
        pending = tl.where(c == k, error, pending - shares * error)
    tl.store(pending_ptr + c * N + n, pending, live)


def round_block(
    pending: Tensor, codes: Tensor, upper: Tensor, groups: Tensor, scales: Tensor, zeros: Tensor, largest_code: int
) -> None:
    """Fill `codes`, and turn `pending` into errors. All but `upper` are contiguous."""
    cache_triton_binaries()
    C, N = pending.shape
    with torch.cuda.device(pending.device if pending.is_cuda else -1):
        _round_block[(ceil_div(N, _BLOCK_N),)](
            pending, codes, upper, groups, scales, zeros, C, N, *upper.stride(), float(largest_code),
            BLOCK_C=triton.next_power_of_2(C), BLOCK_N=_BLOCK_N, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
