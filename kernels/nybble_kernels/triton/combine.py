"""The weighted sum of each token's experts."""

# Reference: reference/experts.py. The sum runs from the first choice on, in fp32, and is rounded once.
#
# Layout: y [M, TOP_K * N] with any row stride, or its splits; routes [M, 2 * TOP_K] fp32; out [M, N].
# Work: one program owns BLOCK columns of a token.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, splits
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.splits import load_activations

_BLOCK = 512
_BLOCK_OF_SPLITS = 128  # a column for each thread, which holds every split of every choice


@triton.jit
def _combine(
    y_ptr, routes_ptr, out_ptr, N, stride_y, split_y, SPLITS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):  # unrolled, so that all the loads are in flight together
        y = load_activations(y_ptr + token * stride_y + j * N + n, n < N, split_y, SPLITS, DTYPE)
        total += y * tl.load(routes_ptr + (2 * token + 1) * TOP_K + j)
    tl.store(out_ptr + token * N + n, narrow(total, DTYPE), n < N)


def combine(y: Tensor, routes: Tensor, dtype: torch.dtype) -> Tensor:
    """As `Backend.combine`, for y with adjacent columns and contiguous routes."""
    top_k = routes.shape[1] // 2
    M, N = len(y), y.shape[1] // top_k
    out = torch.empty((M, N), dtype=dtype, device=y.device)
    if out.numel() > 0:
        block = _BLOCK if splits.count(y) == 1 else _BLOCK_OF_SPLITS
        options = overlap.launch_options() | {"enable_fp_fusion": False}  # the reference rounds each product
        _combine[M, ceil_div(N, block)](
            y, routes, out, N, *splits.strides(y), SPLITS=splits.count(y), TOP_K=top_k, BLOCK=block, **options
        )
    return out
