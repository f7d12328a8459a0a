"""The few PTX instructions that decode weights, each with a portable twin for the interpreter and AMD."""

# The compiler treats the two 16-bit halves of a register apart, which doubles the work. Inline assembly with
# pack=2 takes both at once. It also pins a table look-up to the registers that feed the tensor cores, where a
# plain load would be staged through shared memory.
#
# Every operand and result is uint16 unless stated: floats travel as their bits. Trellis symbols are decoded as uint32.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.language.target_info import cuda_capability_geq

from nybble_kernels.triton.numerics import INTERPRETED, from_bits, to_bits

ENABLED = tl.constexpr(not INTERPRETED and torch.version.hip is None)
IS_OLD_TRITON = tl.constexpr(not INTERPRETED and Version(triton.__version__) < Version("3.9"))


def register_limit(count: int) -> dict[str, int]:
    """Launch options that give a thread that many registers. Unasked, NVIDIA's assembler may spill to use fewer."""
    return {"maxnreg": count} if ENABLED else {}


@triton.jit
def shift(a, BY: tl.constexpr):
    """a >> BY, or a << -BY. The bits that come in are arbitrary, since they may be a neighbour's."""
    if not ENABLED:
        out = a >> BY if BY >= 0 else a << -BY
    elif BY >= 0:
        out = tl.inline_asm_elementwise(f"shr.b32 $0, $1, {int(BY)};", "=r,r", [a], tl.uint16, True, 2)
    else:
        out = tl.inline_asm_elementwise(f"shl.b32 $0, $1, {-int(BY)};", "=r,r", [a], tl.uint16, True, 2)
    return out


@triton.jit
def select(mask, a, b):
    """The bits of a where mask has ones, and of b elsewhere."""
    if ENABLED:  # 0xCA is this function's truth table
        out = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", [mask, a, b], tl.uint16, True, 2)
    else:
        out = (mask & a) | ((mask ^ 0xFFFF) & b)
    return out


@triton.jit
def select_words(mask, a, b):
    """`select` for uint32. Left to itself, the compiler spends two or three instructions."""
    if ENABLED:
        out = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", [mask, a, b], tl.uint32, True, 1)
    else:
        out = ((a ^ b) & mask) ^ b
    return out


@triton.jit
def mix_words(mask, a, b):
    """(a & mask) ^ b, for uint32."""
    if ENABLED:
        out = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [mask, a, b], tl.uint32, True, 1)
    else:
        out = (a & mask) ^ b
    return out


@triton.jit
def permute(a, b, selectors):
    """The four bytes of a and b that the four low nibbles of `selectors` name, all as uint32. Those of a are 0 to 3.

    A nibble of 8 or more gives zero, where the byte that its other bits name is below 128.
    """
    if ENABLED:
        out = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selectors], tl.uint32, True, 1)
    else:
        place = tl.arange(0, 4).to(tl.uint32)[None, None, :]
        nibbles = selectors[:, :, None] >> 4 * place
        chosen = tl.where(nibbles & 4 == 0, a[:, :, None], b[:, :, None]) >> 8 * (nibbles & 3)
        out = tl.sum(tl.where(nibbles & 8 == 0, chosen & 0xFF, 0) << 8 * place, 2)
    return out


@triton.jit
def look_up_nibbles(nibbles, LOW: tl.constexpr, HIGH: tl.constexpr):
    """`permute` of two constant words."""
    if ENABLED:
        # Only one may be an immediate, and the assembler would copy the other into a register for every use. So it is
        # mixed with a zero that the assembler cannot see: the lanes that are both below and above this one.
        out = tl.inline_asm_elementwise(
            f"{{ .reg .b32 a, b; mov.b32 a, %lanemask_lt; mov.b32 b, %lanemask_gt; "
            f"lop3.b32 a, a, b, {int(LOW)}, 0x6A; prmt.b32 $0, a, {int(HIGH)}, $1; }}",
            "=r,r", [nibbles], tl.uint32, True, 1,
        )  # fmt: skip
    else:
        out = permute(tl.full((1, 1), LOW, tl.uint32), tl.full((1, 1), HIGH, tl.uint32), nibbles)
    return out


@triton.jit
def fma(a, b, c, DTYPE: tl.constexpr):
    """a * b + c in fp16 or bf16, rounded once. Subnormal numbers count at their value."""
    if not ENABLED:
        out = to_bits(from_bits(a, DTYPE) * from_bits(b, DTYPE) + from_bits(c, DTYPE), DTYPE)
    elif DTYPE.is_bf16():
        out = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint16, True, 2)
    else:
        out = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint16, True, 2)
    return out


@triton.jit
def finish_products(acc, ALWAYS: tl.constexpr = False):
    """The same fp32 accumulator, for a loop whose left operand is in registers.

    On sm_90, Triton 3.6 lets the next pass decode into registers that an unfinished product still reads
    (triton-lang/triton#9433). Any use of the accumulator makes it wait first. With ALWAYS, later versions wait too.
    """
    if (IS_OLD_TRITON or (ALWAYS and ENABLED)) and cuda_capability_geq(9, 0):
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, False, 1)
    return acc


@triton.jit
def bind_table(table_ptr):
    """Call once, before `look_up`. It keeps the address in a named register, as an operand would be a broadcast."""
    if ENABLED:
        DECLARE: tl.constexpr = ".reg .b64 table; mov.b64 table, $1; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(DECLARE, "=r,l", [table_ptr.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def look_up(table_ptr, index):
    """table_ptr[index], for int32 indices and an int16 or int32 table."""
    if not ENABLED:
        out = tl.load(table_ptr + index)
    elif table_ptr.dtype.element_ty.is_int32():
        WIDE: tl.constexpr = "{ .reg .b64 a; mad.wide.u32 a, $1, 4, table; ld.global.nc.b32 $0, [a]; }"
        out = tl.inline_asm_elementwise(WIDE, "=r,r", [index], tl.int32, True, 1)
    else:
        NARROW: tl.constexpr = "{ .reg .b64 a; mad.wide.u32 a, $1, 2, table; ld.global.nc.b16 $0, [a]; }"
        out = tl.inline_asm_elementwise(NARROW, "=h,r", [index], tl.int16, True, 1)
    return out
