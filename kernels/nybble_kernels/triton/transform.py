"""The arithmetic of an input transform, for the kernels that end in one."""

# (x[:, gather] * scale) @ blockdiag(H) / sqrt(HADAMARD), in fp32. Reference: ReferenceBackend.prepare.
# The rotation takes log2(HADAMARD) rounds of butterflies, in the reference's order.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.transform import InputTransform


class TransformArguments(NamedTuple):
    """A transform as kernels take it. The defaults change nothing."""

    gather: Tensor | None = None  # [K] int32, where -1 takes a zero
    scale: Tensor | None = None  # [K] fp32
    hadamard: int = 1


def transform_arguments(transform: InputTransform | None) -> TransformArguments:
    """The arguments for a transform, or for none."""
    if transform is None:
        return TransformArguments()
    gather = None if transform.gather is None else transform.gather.contiguous()
    scale = None if transform.scale is None else transform.scale.contiguous()
    return TransformArguments(gather, scale, transform.hadamard)


@triton.jit
def source_columns(gather_ptr, k, K):
    """The input column that each of the columns k takes, and whether it takes one."""
    source, live = k, k < K
    if gather_ptr is not None:
        source = tl.load(gather_ptr + k, live, other=-1)
        live = source >= 0
    return source, live


@triton.jit
def _butterflies(x, STRIDE: tl.constexpr):
    """One round of the Walsh-Hadamard transform: (a, b) -> (a + b, a - b), for elements STRIDE apart."""
    halves = tl.reshape(x, (x.shape[0] // (2 * STRIDE), 2, STRIDE))
    # A sum of the two bit patterns gives each element its partner exactly, by a shuffle and in its own layout.
    bits = halves.to(tl.uint32, bitcast=True)
    partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    sign = tl.where(tl.arange(0, 2)[None, :, None] == 0, 1.0, -1.0)
    return tl.reshape(halves * sign + partner, x.shape)


@triton.jit
def scale_and_rotate(x, scale_ptr, k, K, HADAMARD: tl.constexpr):
    """The transform of fp32 values at the columns k, which are gathered already and are whole Hadamard blocks."""
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + k, k < K, other=0.0)
    for level in tl.static_range(12):
        if 1 << level < HADAMARD:
            x = _butterflies(x, 1 << level)
    return x * HADAMARD**-0.5
