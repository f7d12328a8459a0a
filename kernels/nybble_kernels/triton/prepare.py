"""An input transform in one pass."""

# y = (x[:, gather] * scale) @ blockdiag(H) / sqrt(HADAMARD), in fp32. Reference: TorchOps.prepare.
#
# Layout: x [M, any] with any row stride; gather [K] int32, where -1 takes a zero; scale [K] fp32; y [M, K].
# Work: one program owns BLOCK columns of a row, a whole number of Hadamard blocks, and makes log2(HADAMARD)
# rounds of butterflies on them, in the reference's order.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton.numerics import narrow

_MIN_BLOCK = 512


@triton.jit
def _butterflies(x, STRIDE: tl.constexpr):
    a, b = tl.split(tl.permute(tl.reshape(x, (x.shape[0] // (2 * STRIDE), 2, STRIDE)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), x.shape)


@triton.jit
def _prepare(x_ptr, gather_ptr, scale_ptr, y_ptr, K, stride_x, HADAMARD: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, live = k, k < K
    if gather_ptr is not None:
        source = tl.load(gather_ptr + k, live, other=-1)
        live = source >= 0
    x = tl.load(x_ptr + row * stride_x + source, live, other=0.0).to(tl.float32)
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + k, k < K, other=0.0)
    for level in tl.static_range(12):
        if 1 << level < HADAMARD:
            x = _butterflies(x, 1 << level)
    tl.store(y_ptr + row * K + k, narrow(x * HADAMARD**-0.5, y_ptr.dtype.element_ty), k < K)


def prepare(x: Tensor, transform: InputTransform) -> Tensor:
    """[M, any] with adjacent columns -> [M, K]."""
    M, K = len(x), transform.width(x.shape[1])
    y = torch.empty((M, K), dtype=x.dtype, device=x.device)
    gather, scale = (None if part is None else part.contiguous() for part in (transform.gather, transform.scale))
    block = max(_MIN_BLOCK, transform.hadamard)
    if M > 0:
        _prepare[M, ceil_div(K, block)](
            x, gather, scale, y, K, x.stride(0), HADAMARD=transform.hadamard, BLOCK=block, enable_fp_fusion=True
        )
    return y
