"""An activation function and an input transform in one pass. Either may be left out."""

# y = transform(KIND(x) * times). Reference: ReferenceBackend.activate and ReferenceBackend.prepare.
# The activations between the two are rounded as the separate ops would round them.
#
# Layout: x and times [M, any] with any row stride, or their splits; y [M, K].
# Work: one program owns BLOCK columns of a row, a whole number of Hadamard blocks.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Activation, ClampedSwiglu
from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import overlap, splits
from nybble_kernels.triton.numerics import clamp, narrow
from nybble_kernels.triton.splits import load_activations
from nybble_kernels.triton.transform import scale_and_rotate, source_columns, transform_arguments

_MIN_BLOCK = 1024


@triton.jit
def activation(x, KIND: tl.constexpr):
    """The activation function of fp32 values. All but the sigmoid keep the zeros of padding."""
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    return y


@triton.jit
def _activate(
    x_ptr, times_ptr, gather_ptr, scale_ptr, y_ptr, K, stride_x, split_x, stride_times, split_times, alpha, limit,
    KIND: tl.constexpr, X_SPLITS: tl.constexpr, TIMES_SPLITS: tl.constexpr, HADAMARD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, live = source_columns(gather_ptr, k, K)
    x = load_activations(x_ptr + row * stride_x + source, live, split_x, X_SPLITS, DTYPE)
    if KIND is not None:
        if times_ptr is not None:
            times = load_activations(times_ptr + row * stride_times + source, live, split_times, TIMES_SPLITS, DTYPE)
        if KIND == "clamped_swiglu":
            gate = tl.where(x > limit, limit, x)
            x = gate * tl.sigmoid(alpha * gate) * (clamp(times, limit) + 1)
        elif times_ptr is not None:
            x = activation(x, KIND) * times
        elif KIND == "sigmoid":
            x = tl.where(live, activation(x, KIND), 0.0)
        else:
            x = activation(x, KIND)
        x = narrow(x, DTYPE).to(tl.float32)
    y = scale_and_rotate(x, scale_ptr, k, K, HADAMARD)
    tl.store(y_ptr + row * K + k, narrow(y, DTYPE), k < K)


def activate(
    x: Tensor,
    kind: Activation | ClampedSwiglu | None,
    times: Tensor | None,
    transform: InputTransform | None,
    dtype: torch.dtype,
) -> Tensor:
    """`Backend.activate` if a kind is given, and then `Backend.prepare` if a transform is. Columns are adjacent."""
    M = len(x)
    K = x.shape[1] if transform is None else transform.width(x.shape[1])
    y = torch.empty((M, K), dtype=dtype, device=x.device)
    if y.numel() == 0:
        return y
    gather, scale, hadamard = transform_arguments(transform)
    block = max(_MIN_BLOCK, hadamard)
    name: str | None
    if isinstance(kind, ClampedSwiglu):
        name, numbers = "clamped_swiglu", (float(kind.alpha), float(kind.limit))
    else:
        name, numbers = kind, (0.0, 0.0)
    _activate[M, ceil_div(K, block)](
        x, times, gather, scale, y, K, *splits.strides(x), *splits.strides(times), *numbers,
        KIND=name, X_SPLITS=splits.count(x), TIMES_SPLITS=splits.count(times), HADAMARD=hadamard, BLOCK=block,
        **overlap.launch_options(),
    )  # fmt: skip
    return y
