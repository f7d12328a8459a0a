"""Rotary position embedding."""

# Reference: ReferenceBackend.rotary_angles and ReferenceBackend.rotate. Both compute in fp32 and round once.
#
# Layout: x [M, heads * D] with any row stride; angles [M, 2F] fp32; y [M, heads * D].
# Work: one program owns some heads of a row.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.splits import load_activations

_BLOCK_HEADS = 4


@triton.jit
def load_rotated(
    x_ptr, angles_ptr, token, d, live, stride_split, SPLITS: tl.constexpr, F: tl.constexpr, DTYPE: tl.constexpr
):  # fmt: skip
    """Channels d of the heads that start at x_ptr, in DTYPE. They are rotated if there are angles."""
    x = load_activations(x_ptr + d, live, stride_split, SPLITS, DTYPE)
    if angles_ptr is not None:
        turns = d < 2 * F
        pair = d % F
        is_second = d // F
        partner = load_activations(x_ptr + (1 - is_second) * F + pair, live & turns, stride_split, SPLITS, DTYPE)
        cos = tl.load(angles_ptr + token * 2 * F + pair, turns, other=1.0)
        sin = tl.load(angles_ptr + token * 2 * F + F + pair, turns, other=0.0)
        x = tl.fma(x, cos, tl.where(d < F, -partner, partner) * sin)
    return narrow(x, DTYPE)


@triton.jit
def _rotate(
    x_ptr, angles_ptr, y_ptr, num_heads, stride_x,
    D: tl.constexpr, F: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    live = (head < num_heads) & (d < D)
    y = load_rotated(x_ptr + token * stride_x + head * D, angles_ptr, token, d, live, 0, 1, F, y_ptr.dtype.element_ty)
    tl.store(y_ptr + (token * num_heads + head) * D + d, y, live)


def rotate(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    """As `Backend.rotate`, for x with adjacent columns and contiguous angles."""
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    num_heads = x.shape[1] // head_dim
    if y.numel() > 0:
        _rotate[len(x), ceil_div(num_heads, _BLOCK_HEADS)](
            x, angles, y, num_heads, x.stride(0), D=head_dim, F=angles.shape[1] // 2,
            BLOCK_HEADS=_BLOCK_HEADS, BLOCK_D=triton.next_power_of_2(head_dim), **overlap.launch_options(),
        )  # fmt: skip
    return y
