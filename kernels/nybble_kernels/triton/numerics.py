"""16-bit arithmetic that means the same on a GPU and in Triton's interpreter.

The interpreter holds bf16 as raw bits: it multiplies them as integers and truncates when it narrows.
Kernels therefore touch bf16 only by loading it, storing it, widening it and calling these two.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)
