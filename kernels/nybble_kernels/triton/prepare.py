"""An input transform in one pass, which can include the activation function before it."""

# y = (x[:, gather] * scale) @ blockdiag(H) / sqrt(HADAMARD), in fp32. Reference: ReferenceBackend.prepare.
# With a KIND, x is first replaced by KIND(x) * times, rounded as the separate op would round it.
#
# Layout: x and times [M, any] with any row stride; gather [K] int32, where -1 takes a zero; scale [K] fp32; y [M, K].
# Work: one program owns BLOCK columns of a row, a whole number of Hadamard blocks, and makes log2(HADAMARD)
# rounds of butterflies on them, in the reference's order.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Activation
from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.pointwise import activation

_MIN_BLOCK = 512


@triton.jit
def _butterflies(x, STRIDE: tl.constexpr):
    """One round of the Walsh-Hadamard transform: (a, b) -> (a + b, a - b), for elements STRIDE apart."""
    halves = tl.reshape(x, (x.shape[0] // (2 * STRIDE), 2, STRIDE))
    a, b = tl.split(tl.permute(halves, (0, 2, 1)))
    mixed = tl.permute(tl.join(a + b, a - b), (0, 2, 1))
    return tl.reshape(mixed, x.shape)


@triton.jit
def _prepare(
    x_ptr, times_ptr, gather_ptr, scale_ptr, y_ptr, K, stride_x, stride_times,
    KIND: tl.constexpr, HADAMARD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, live = k, k < K
    if gather_ptr is not None:
        source = tl.load(gather_ptr + k, live, other=-1)
        live = source >= 0
    x = tl.load(x_ptr + row * stride_x + source, live, other=0.0).to(tl.float32)
    if KIND is not None:  # every activation function keeps the zeros of padding
        x = activation(x, KIND)
        if times_ptr is not None:
            x *= tl.load(times_ptr + row * stride_times + source, live, other=0.0).to(tl.float32)
        x = narrow(x, DTYPE).to(tl.float32)
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + k, k < K, other=0.0)
    for level in tl.static_range(12):
        if 1 << level < HADAMARD:
            x = _butterflies(x, 1 << level)
    tl.store(y_ptr + row * K + k, narrow(x * HADAMARD**-0.5, DTYPE), k < K)


def prepare(
    x: Tensor, transform: InputTransform, kind: Activation | None = None, times: Tensor | None = None
) -> Tensor:
    """As `Backend.prepare`, after `Backend.activate` if a kind is given. The inputs have adjacent columns."""
    M, K = len(x), transform.width(x.shape[1])
    y = torch.empty((M, K), dtype=x.dtype, device=x.device)
    if M == 0:
        return y
    gather = None if transform.gather is None else transform.gather.contiguous()
    scale = None if transform.scale is None else transform.scale.contiguous()
    stride_times = 0 if times is None else times.stride(0)
    block = max(_MIN_BLOCK, transform.hadamard)
    _prepare[M, ceil_div(K, block)](
        x, times, gather, scale, y, K, x.stride(0), stride_times,
        KIND=kind, HADAMARD=transform.hadamard, BLOCK=block, enable_fp_fusion=True,
    )  # fmt: skip
    return y
