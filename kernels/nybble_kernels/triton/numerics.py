"""16-bit arithmetic that means the same on a GPU and in Triton's interpreter.

The interpreter holds bf16 as raw bits: it multiplies them as integers and truncates when it narrows.
Kernels therefore touch bf16 only by loading it, storing it, widening it and calling these.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import math

import triton
import triton.language as tl

from nybble_kernels.triton.interpreter import skip_needless_work

LOG2_E = tl.constexpr(math.log2(math.e))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
if INTERPRETED:
    skip_needless_work()


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """x in DTYPE, rounded to nearest even. x must be fp32 if DTYPE is bf16."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = x.to(tl.uint32, bitcast=True)
        bits += 0x7FFF + ((bits >> 16) & 1)  # half of the last kept place, less one if that place is even
        x = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dot(a, b, acc):
    """acc + a @ b for 16-bit a and b, summed in fp32. acc may be None."""
    if INTERPRETED:  # in fp64, because numpy orders an fp32 sum by the element's place in the tile
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        product = tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
        out = product if acc is None else acc + product
    else:
        out = tl.dot(a, b, acc)
    return out


@triton.jit
def to_bits(x, DTYPE: tl.constexpr):
    """fp32 -> the uint16 pattern of the nearest DTYPE."""
    return narrow(x, DTYPE).to(tl.uint16, bitcast=True)


@triton.jit
def from_bits(bits, DTYPE: tl.constexpr):
    """The uint16 pattern of a DTYPE -> fp32."""
    if DTYPE.is_bf16():
        x = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return x


@triton.jit
def clamp(x, limit):
    """fp32 x held within +-limit. Unlike a minimum and a maximum, this keeps NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def rough_tanh(x):
    """tanh of fp32 x, with an absolute error near 1e-7. Triton's own is missing from the interpreter."""
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def tanh(x):
    """tanh of fp32 x, with a small relative error. Near zero, where `rough_tanh` cancels, it is Taylor's series."""
    is_small = tl.abs(x) < 0.25
    square = tl.where(is_small, x * x, 0.0)
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(is_small, x * series, rough_tanh(x))
