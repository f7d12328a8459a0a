"""Reading a tile of the planar layout inside a kernel."""

# Affine codes are never converted from integers, an instruction that runs at a fraction of the rate. Read as
# a 16-bit float, a pattern below 256 is that many of the smallest subnormal number: 2^-24 in fp16, 2^-133 in
# bf16. So a masked code is a float already. One fused multiply-add, by the largest power of two, lifts it into
# the normal range and subtracts the zero, and the power of two that is left over goes into the fp32 scale.
# A code higher up in its byte only needs a smaller multiplier, so one shift serves a whole word.
#
# At 4 bits that is a shift, four masks and four multiply-adds for a register of eight weights.
#
# The compiler decodes straight into the tensor cores' registers only if the operand derives from nothing but
# tensor loads and constants. One broadcast scalar among its inputs, and every weight crosses shared memory.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from nybble_kernels.triton import ptx
from nybble_kernels.triton.numerics import from_bits, to_bits


@triton.jit
def _side_by_side(a, b):
    """Concatenates two [rows, columns] tiles along the columns."""
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _load_fields(
    plane_ptr, tile, n, live, N, BITS: tl.constexpr, CODES: tl.constexpr, MIN_SHIFT: tl.constexpr
):  # fmt: skip
    """[len(n), CODES] uint16: each code's word, shifted until its field starts below bit MIN_SHIFT. Not masked."""
    WORDS: tl.constexpr = CODES * BITS // 16
    plane_ptr += tl.cast(tile, tl.int64) * N * WORDS
    words = tl.load(plane_ptr + n[:, None] * WORDS + tl.arange(0, WORDS)[None, :], live[:, None], other=0)
    # Each round doubles the fields laid side by side. Joins stay in registers, whereas one shift by a
    # broadcast vector would send every weight through shared memory.
    fields = words.to(tl.uint16)
    for level in tl.static_range(4):
        if BITS << level < MIN_SHIFT:
            fields = _side_by_side(fields, fields)
        elif BITS << level < 16:
            fields = _side_by_side(fields, ptx.shift(fields, BITS << level))
    return fields


@triton.jit
def _constant(VALUE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.uint16)


@triton.jit
def load_codes(low_ptr, high_ptr, tile, n, live, N, LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr):
    """The codes of rows n in one tile, as [len(n), CODES] uint16. Rows that are not `live` are not read."""
    codes = _load_fields(low_ptr, tile, n, live, N, LOW, CODES, 1)
    if HIGH > 0:
        high = _load_fields(high_ptr, tile, n, live, N, HIGH, CODES, 1)
        codes = ptx.select(_constant(2**LOW - 1), codes, ptx.shift(high, -LOW))
    return ptx.select(_constant(2 ** (LOW + HIGH) - 1), codes, _constant(0))


@triton.jit
def load_group(groups_ptr, tile, groups_per_tile, n, live, N, BITS: tl.constexpr):
    """The scale and the affine zero, [len(n), 1] fp32. Rows that are not `live` get the scale 0."""
    index = (tl.cast(tile, tl.int64) * groups_per_tile >> 30).to(tl.int32) * N + n[:, None]
    if groups_ptr.dtype.element_ty.is_fp16():  # read with its neighbour, so that the copy can be asynchronous
        two = tl.load(groups_ptr.to(tl.pointer_type(tl.int32)) + (index >> 1), live[:, None], other=0)
        scale = from_bits((two >> (index & 1) * 16).to(tl.uint16), tl.float16)
        zero = tl.full((1, 1), 2 ** (BITS - 1), tl.float32)
    else:
        group = tl.load(groups_ptr + index, live[:, None], other=0)
        scale = from_bits(group.to(tl.uint16), tl.float16)
        zero = from_bits((group >> 16).to(tl.uint16), tl.float16)
    return scale, zero


@triton.jit
def affine_operand(
    low_ptr, high_ptr, tile, n, live, N, zero,
    LOW: tl.constexpr, HIGH: tl.constexpr, TILE: tl.constexpr, FINE_ZEROS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """(code - zero) / gain as [len(n), TILE] DTYPE, and the gain."""
    MANTISSA: tl.constexpr = 7 if DTYPE.is_bf16() else 10
    LARGEST: tl.constexpr = 254 if DTYPE.is_bf16() else 30  # the exponent fields of 2^127 and 2^15
    GAIN: tl.constexpr = 2.0 ** (MANTISSA - 1)
    if HIGH > 0:
        codes = load_codes(low_ptr, high_ptr, tile, n, live, N, LOW, HIGH, TILE)
        lift = _constant(LARGEST << MANTISSA)
    else:
        # The masks and multipliers are joined as the fields are, so that each register's are constants.
        mask = tl.full((n.shape[0], TILE * LOW // 16), 2**LOW - 1, tl.uint16)
        lift = tl.full(mask.shape, LARGEST << MANTISSA, tl.uint16)
        for level in tl.static_range(3):
            if LOW << level < 8:
                mask = _side_by_side(mask, mask << (LOW << level))
                lift = _side_by_side(lift, lift - (LOW << level << MANTISSA))
        fields = _load_fields(low_ptr, tile, n, live, N, LOW, TILE, 8)
        codes = ptx.select(_side_by_side(mask, mask), fields, _constant(0))
        lift = _side_by_side(lift, lift)

    offset = zero * (-1 / GAIN)
    if zero.numel == 1:  # symmetric: the sign and the exponent of the same offset, as a constant
        coarse = _constant(0x8000 | (LARGEST // 2 + LOW + HIGH - MANTISSA) << MANTISSA)
    else:
        coarse = to_bits(offset, DTYPE)
    w = ptx.fma(codes, lift, coarse, DTYPE)
    if FINE_ZEROS:  # add the digits of the offset that DTYPE could not hold
        one = _constant(LARGEST // 2 << MANTISSA)
        remainder = to_bits(offset - from_bits(coarse, DTYPE), DTYPE)
        w = ptx.fma(w, one, remainder, DTYPE)
    return w.to(DTYPE, bitcast=True), GAIN


@triton.jit
def codebook_operand(codes, table_ptr, DTYPE: tl.constexpr):
    """The table's entries for [rows, CODES] codes, in DTYPE: [rows, 2 * CODES] if they are pairs."""
    entries = ptx.look_up(table_ptr, codes.to(tl.int32))
    if entries.dtype.is_int32():
        entries = tl.interleave(entries.to(tl.int16), (entries >> 16).to(tl.int16))
    return entries.to(DTYPE, bitcast=True)
