"""Reading a tile of the planar layout inside a kernel."""

# Affine codes are never converted from integers, an instruction that runs at a fraction of the rate. Read as
# a 16-bit float, a pattern below 256 is that many of the smallest subnormal number: 2^-24 in fp16, 2^-133 in
# bf16. So a masked code is a float already, and one fused multiply-add scales it and subtracts its zero.
# The multiplier is the scale, lifted to the top of the type's range; the row's gain undoes that after the product.
# A code higher up in its byte only needs a smaller multiplier, so one shift serves a whole word.
#
# At 4 bits that is a shift, four masks and four multiply-adds for a register of eight weights. At 3, 5 and 6 bits
# the two planes are first merged, a word at a time, into fields of 4 or 8 bits.
#
# The rounding of an offset, -zero * scale, errs alike in a whole group. In bf16 that is a hundredth of a step for 4-bit
# codes, but would be a fifth for 8-bit ones. Wide codes with zeros are therefore centred first, which is exact and
# leaves a small offset.
#
# The compiler decodes straight into the tensor cores' registers only if the operand derives from nothing but
# tensor loads and constants. One broadcast scalar among its inputs, and every weight crosses shared memory.
# Values that many weights share are written for each, and computed once.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from nybble_kernels.triton import layout, ptx, trellis_decode
from nybble_kernels.triton.fragments import halves, side_by_side

TILE = tl.constexpr(layout.TILE)
_MAX_UNCENTERED_BITS = tl.constexpr(layout.MAX_UNCENTERED_BITS)
_SIGN = tl.constexpr(0x8000)  # alone it is -0, which adds nothing


@triton.jit
def _shifted(words, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    """COUNT copies of the words side by side, shifted right by FIRST, FIRST + STEP and so on."""
    if COUNT > 1:
        HALF: tl.constexpr = COUNT // 2
        out = side_by_side(_shifted(words, FIRST, STEP, HALF), _shifted(words, FIRST + HALF * STEP, STEP, HALF))
    elif FIRST == 0:
        out = words
    else:
        out = ptx.shift(words, FIRST)
    return out


@triton.jit
def _constant(VALUE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.uint16)


@triton.jit
def _load_plane(plane_ptr, tile, n, live, N, WORDS: tl.constexpr, columns):
    """Some columns of the words of rows n, as uint16. `live` is a mask of two dimensions."""
    plane_ptr += tl.cast(tile, tl.int64) * N * WORDS
    return tl.load(plane_ptr + n[:, None] * WORDS + columns[None, :], live, other=0).to(tl.uint16)


@triton.jit
def _load_high(high_ptr, tile, n, live, N, LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr):
    """Copies of the high plane's words, each shifted so that its bits lie above the low bits of their codes."""
    WORDS: tl.constexpr = CODES * HIGH // 16
    COPIES: tl.constexpr = 2 * LOW // HIGH
    if ptx.IS_OLD_TRITON and not cuda_capability_geq(9, 0) and CODES == TILE and WORDS == 8:
        # There four threads share 16 inputs and not 8, so two copies are joined by the loads.
        columns = tl.arange(0, 16)
        first = _load_plane(high_ptr, tile, n, live[:, None] & (columns < 8)[None, :], N, WORDS, columns % 8)
        second = _load_plane(high_ptr, tile, n, live[:, None] & (columns >= 8)[None, :], N, WORDS, columns % 8)
        both = ptx.select(first, first, ptx.shift(second, 1))
        high = _shifted(both, -LOW, 2, COPIES // 2)
    else:
        words = _load_plane(high_ptr, tile, n, live[:, None], N, WORDS, tl.arange(0, WORDS))
        high = _shifted(words, -LOW, HIGH, COPIES)
    return high


@triton.jit
def _load_words(low_ptr, high_ptr, tile, n, live, N, LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr):
    """Words of whole codes, as if in one plane: of LOW bits, or of 2 * LOW with arbitrary bits above each code."""
    WORDS: tl.constexpr = CODES * LOW // 16
    words = _load_plane(low_ptr, tile, n, live[:, None], N, WORDS, tl.arange(0, WORDS))
    if HIGH > 0:
        high = _load_high(high_ptr, tile, n, live, N, LOW, HIGH, CODES)
        LOW_HALVES: tl.constexpr = 0x3333 if LOW == 2 else 0x0F0F
        words = ptx.select(_constant(LOW_HALVES), _shifted(words, 0, LOW, 2), high)
    return words


@triton.jit
def _load_groups(groups_ptr, tile, groups_per_tile, n, live, N, GROUPS: tl.constexpr):
    """The words of `groups` for each weight in a tile's first half, and for each in its second."""
    row = (tl.cast(tile, tl.int64) * groups_per_tile >> 30).to(tl.int32) * N + n[:, None]
    if groups_ptr.dtype.element_ty.is_int16() and GROUPS == 1:
        # An asynchronous copy takes the neighbour too. Two masked loads pick the half, where a shift by
        # the row's parity would derive from a scalar.
        two_ptr = groups_ptr.to(tl.pointer_type(tl.int32)) + (row >> 1)
        even = tl.load(two_ptr, live[:, None] & (row & 1 == 0), other=0)
        odd = tl.load(two_ptr, live[:, None] & (row & 1 == 1), other=0)
        words = even | odd >> 16
    else:
        words = tl.load(groups_ptr + row * GROUPS + tl.arange(0, GROUPS)[None, :], live[:, None], other=0)
    ROWS: tl.constexpr = n.shape[0]
    if GROUPS == 1:
        first = tl.broadcast_to(words, (ROWS, TILE // 2))
        second = first
    else:
        each = tl.broadcast_to(words[:, :, None], (ROWS, GROUPS, TILE // GROUPS))
        first, second = tl.split(tl.permute(tl.reshape(each, (ROWS, 2, TILE // 2)), (0, 2, 1)))
    return first, second


@triton.jit
def _affine(words, groups, BITS: tl.constexpr, HAS_ZEROS: tl.constexpr, DTYPE: tl.constexpr):
    """The weights whose codes are in the words' low bytes."""
    MANTISSA: tl.constexpr = 7 if DTYPE.is_bf16() else 10
    ONE: tl.constexpr = (127 if DTYPE.is_bf16() else 15) << MANTISSA
    FIELD: tl.constexpr = 16 * words.shape[1] // TILE

    # The masks, and the factors that make up for a field's place in its byte, are joined as the fields are.
    mask = tl.full(words.shape, 2**BITS - 1, tl.uint16)
    place = tl.full(words.shape, ONE, tl.uint16)
    for level in tl.static_range(2):
        if FIELD << level < 8:
            words = side_by_side(words, words)
            mask = side_by_side(mask, mask << (FIELD << level))
            place = side_by_side(place, place - (FIELD << level << MANTISSA))
    codes = ptx.select(mask, words, _constant(0))

    multiplier = groups.to(tl.uint16)
    if HAS_ZEROS:
        offset = (groups >> 16).to(tl.uint16)
    else:
        MIDDLE: tl.constexpr = 2 ** (BITS - 1)  # a subnormal number too, and a power of two, so the product is exact
        offset = ptx.fma(multiplier, _constant(_SIGN | MIDDLE), _constant(_SIGN), DTYPE)
    if HAS_ZEROS and BITS > _MAX_UNCENTERED_BITS:
        LARGEST_POWER: tl.constexpr = 2 * ONE
        LIFTED_MIDDLE: tl.constexpr = ONE + ((BITS - MANTISSA) << MANTISSA)
        codes = ptx.fma(codes, _constant(LARGEST_POWER), _constant(_SIGN | LIFTED_MIDDLE), DTYPE)
    elif FIELD < 8:
        multiplier = ptx.fma(multiplier, place, _constant(_SIGN), DTYPE)
    return ptx.fma(codes, multiplier, offset, DTYPE)


@triton.jit
def _codebook(words, multiplier, table_ptr, BITS: tl.constexpr, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """The weights whose codes are in the words' low bytes."""
    FIELDS: tl.constexpr = CODES // words.shape[1]
    codes = ptx.select(_constant(2**BITS - 1), _shifted(words, 0, 16 // FIELDS, FIELDS // 2), _constant(0))
    entries = ptx.look_up(table_ptr, codes.to(tl.int32))
    if CODES < TILE:
        entries = halves(entries)
    return ptx.fma(entries.to(tl.uint16), multiplier.to(tl.uint16), _constant(_SIGN), DTYPE)


@triton.jit
def _trellis(sums, groups, DTYPE: tl.constexpr):
    """The weights that have those sums of table entries, which are below 256 and so serve as affine codes."""
    return ptx.fma(sums, groups.to(tl.uint16), (groups >> 16).to(tl.uint16), DTYPE)


@triton.jit
def load_tile(
    low_ptr, high_ptr, groups_ptr, table_ptr, tile, groups_per_tile, n, live, N,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Rows n of one tile over their gains, as [len(n), TILE] DTYPE. Rows that are not `live` are zeros, and not read.

    With a table, `ptx.bind_table` must have been called.
    """
    BITS: tl.constexpr = LOW + HIGH
    IS_TRELLIS: tl.constexpr = low_ptr.dtype.element_ty.is_int32()
    if IS_TRELLIS:
        first_sums, second_sums = trellis_decode.load_sums(low_ptr, tile, n, live, N, BITS)
    else:
        low_bytes = _load_words(low_ptr, high_ptr, tile, n, live, N, LOW, HIGH, CODES)
        high_bytes = ptx.shift(low_bytes, 8)
    first_groups, second_groups = _load_groups(groups_ptr, tile, groups_per_tile, n, live, N, GROUPS)
    # The halves are decoded apart because the compiler may multiply them apart, and would else mix their registers.
    if IS_TRELLIS:
        first = _trellis(first_sums, first_groups, DTYPE)
        second = _trellis(second_sums, second_groups, DTYPE)
    elif table_ptr is None:
        HAS_ZEROS: tl.constexpr = groups_ptr.dtype.element_ty.is_int32()
        first = _affine(low_bytes, first_groups, BITS, HAS_ZEROS, DTYPE)
        second = _affine(high_bytes, second_groups, BITS, HAS_ZEROS, DTYPE)
    else:
        first = _codebook(low_bytes, first_groups, table_ptr, BITS, CODES, DTYPE)
        second = _codebook(high_bytes, second_groups, table_ptr, BITS, CODES, DTYPE)
    return side_by_side(first, second).to(DTYPE, bitcast=True)
