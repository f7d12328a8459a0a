"""Reading the result of a matmul whose K was split."""

# Adding the splits would cost a launch of its own, so the kernel that reads the result does it. In place of [M, N]
# activations it then gets [M, N, splits] fp32 with adjacent columns, which slices by columns in the same way.
# It adds them in order and rounds once, so the bits are those of `add_splits` followed by the plain kernel.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap
from nybble_kernels.triton.numerics import narrow

_BLOCK = 512
_MAX_IN_FLIGHT = tl.constexpr(7 * 4096)  # loaded values; more spill registers


def count(x: Tensor | None) -> int:
    """The number of splits, which is 1 for plain activations."""
    return x.shape[2] if x is not None and x.dim() == 3 else 1


def strides(x: Tensor | None) -> tuple[int, int]:
    """The elements from one row to the next, and from one split to the next."""
    if x is None:
        return 0, 0
    return x.stride(0), x.stride(2) if x.dim() == 3 else 0


@triton.jit
def load_activations(x_ptr, live, stride_split, SPLITS: tl.constexpr, DTYPE: tl.constexpr):
    """Activations or the sum of their splits, as fp32 values that DTYPE holds. Zeros where not `live`."""
    x = tl.load(x_ptr, live, other=0.0).to(tl.float32)
    if SPLITS > 1:
        AT_ONCE: tl.constexpr = max(1, min(SPLITS - 1, _MAX_IN_FLIGHT // x.numel))
        for split in tl.range(1, SPLITS, loop_unroll_factor=AT_ONCE):
            x += tl.load(x_ptr + split * stride_split, live, other=0.0)
        x = narrow(x, DTYPE).to(tl.float32)
    return x


@triton.jit
def _add_splits(x_ptr, y_ptr, N, stride_x, stride_split, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = load_activations(x_ptr + row * stride_x + n, n < N, stride_split, SPLITS, DTYPE)
    tl.store(y_ptr + row * N + n, narrow(y, DTYPE), n < N)


def add_splits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[M, N, splits] -> [M, N] in `dtype`. Plain activations are returned as they are."""
    if count(x) == 1:
        return x
    M, N = x.shape[:2]
    y = torch.empty((M, N), dtype=dtype, device=x.device)
    if y.numel() > 0:
        _add_splits[M, ceil_div(N, _BLOCK)](
            x, y, N, *strides(x), SPLITS=count(x), BLOCK=_BLOCK, **overlap.launch_options()
        )
    return y
