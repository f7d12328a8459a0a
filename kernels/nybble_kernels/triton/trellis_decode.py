"""Turning a tile of trellis symbols into their table sums inside a kernel. Reference: TrellisCode.decode."""

# trellis_layout.py draws the words. A tensor of words is [rows, 4] uint32, with a column for each thread.
#
# `prmt` looks up four nibbles in a table of eight bytes, and gives zero for a nibble of 8 or more. A table of 16 is
# thus two of them, the second with the nibbles' top bits flipped, and the results are added. For eight weights at
# 4 bits that makes 4 instructions for the indices, 4 shifts for their upper halves, 8 look-ups, 4 additions,
# and 4 to widen bytes. dequantize.py scales the sums as it does affine codes, with 4 more.
#
# Each phase is decoded apart, and only 16-bit results are joined. A join of 32-bit words would make the compiler give
# a thread of sm_80 four neighbouring inputs in place of two, and send every weight through shared memory.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from nybble_kernels.trellis import CODES
from nybble_kernels.triton import ptx
from nybble_kernels.triton.fragments import halves, side_by_side
from nybble_kernels.triton.trellis_layout import THREADS_PER_ROW, table_words

PLANE_WORDS = tl.constexpr(THREADS_PER_ROW)  # of one row
_WIDTHS = range(max(CODES) + 1)
# Constants are part of a binary's key in Triton's cache, so other tables can never meet a stale one.
_TABLES = tl.constexpr(tuple(table_words(CODES[bits]) if bits in CODES else () for bits in _WIDTHS))


@triton.jit
def _word(VALUE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.uint32)


@triton.jit
def _load_plane(planes_ptr, PLANE: tl.constexpr, n, live, N):
    offsets = (PLANE * N + n)[:, None] * PLANE_WORDS + tl.arange(0, PLANE_WORDS)[None, :]
    return tl.load(planes_ptr + offsets, live[:, None], other=0).to(tl.uint32)


@triton.jit
def _indices(s0, s1, s2, s3, extra, BITS: tl.constexpr, PARITY: tl.constexpr):
    """i and j of `TrellisCode.indices`, a nibble each, in the order of `table_words`.

    Below 4 bits, the symbols have arbitrary bits above them.
    """
    u = s0 ^ s2
    if BITS == 2:
        i = ptx.select_words(_word(0x33333333), s0 ^ s3, s1 << 2)
        j = i  # there is no second table
    elif BITS == 3:
        i = u & 0x77777777
        j = ptx.select_words(_word(0x77777777), s1, i << 3)
    elif BITS == 4:
        i = u
        j = ptx.mix_words(_word(0x88888888), u, s1)
    else:
        LOW_BITS: tl.constexpr = (0x11111111 << PARITY) if BITS == 5 else (0x33333333 << 2 * PARITY)
        i = ptx.select_words(_word(LOW_BITS), extra, u)
        j = ptx.mix_words(_word(LOW_BITS), u, s1)
    return i, j


@triton.jit
def _sums(i, flipped_i, j, flipped_j, BITS: tl.constexpr, PARITY: tl.constexpr):
    """first[i] + second[j] for the four low nibbles of each word, as [rows, 16] uint16: two steps of the 8 lanes."""
    AT: tl.constexpr = 8 * PARITY
    sums = ptx.look_up_nibbles(i, _TABLES[BITS][AT], _TABLES[BITS][AT + 1])
    if BITS != 3:  # whose i is below 8
        sums += ptx.look_up_nibbles(flipped_i, _TABLES[BITS][AT + 2], _TABLES[BITS][AT + 3])
    if BITS != 2:
        sums += ptx.look_up_nibbles(j, _TABLES[BITS][AT + 4], _TABLES[BITS][AT + 5])
        sums += ptx.look_up_nibbles(flipped_j, _TABLES[BITS][AT + 6], _TABLES[BITS][AT + 7])
    earlier = ptx.permute(sums, _word(0), _word(0x4140))
    later = ptx.permute(sums, _word(0), _word(0x4342))
    return side_by_side(halves(earlier), halves(later))


@triton.jit
def _phase(s0, s1, s2, s3, extra, BITS: tl.constexpr, PARITY: tl.constexpr):
    """`_sums` of a phase's two steps in the tile's first half, and of its two in the second."""
    i, j = _indices(s0, s1, s2, s3, extra, BITS, PARITY)
    flipped_i = i ^ 0x88888888
    flipped_j = j ^ 0x88888888
    first = _sums(i, flipped_i, j, flipped_j, BITS, PARITY)
    second = _sums(i >> 16, flipped_i >> 16, j >> 16, flipped_j >> 16, BITS, PARITY)
    return first, second


@triton.jit
def _in_input_order(phase0, phase1, phase2, phase3):
    ROWS: tl.constexpr = phase0.shape[0]
    by_phase = side_by_side(side_by_side(phase0, phase1), side_by_side(phase2, phase3))
    return tl.reshape(tl.permute(tl.reshape(by_phase, (ROWS, 4, 2, 8)), (0, 2, 1, 3)), (ROWS, 64))


@triton.jit
def load_sums(planes_ptr, tile, n, live, N, BITS: tl.constexpr):
    """first[i] + second[j] for rows n of a tile's first half, and of its second, each as [len(n), 64] uint16."""
    planes_ptr += tl.cast(tile, tl.int64) * N * (BITS * PLANE_WORDS)
    earlier_tail = _load_plane(planes_ptr, 0, n, live, N)
    head = _load_plane(planes_ptr, BITS - 1, n, live, N)
    tail = _load_plane(planes_ptr, BITS, n, live, N)
    w2 = ptx.permute(head, tail, _word(0x5410))
    w3 = ptx.permute(head, tail, _word(0x7632))
    earlier_w2 = ptx.permute(w2, earlier_tail, _word(0x2105))
    earlier_w3 = ptx.permute(w3, earlier_tail, _word(0x2107))
    earlier_w1 = earlier_w3 >> 2  # at 2 bits, the only width that looks so far back
    if BITS == 2:
        w0 = w2 >> 2
        w1 = w3 >> 2
    elif BITS == 3:
        w1 = _load_plane(planes_ptr, 1, n, live, N)
        w0 = ptx.select_words(_word(0x11111111), w1 >> 3, ptx.select_words(_word(0x22222222), w2 >> 2, w3 >> 1))
    else:
        w0 = _load_plane(planes_ptr, 1, n, live, N)
        w1 = _load_plane(planes_ptr, 2, n, live, N)
    extra, later_extra = w0, w0  # unused up to 4 bits
    if BITS > 4:
        extra = _load_plane(planes_ptr, 3, n, live, N)
        later_extra = extra >> 2 if BITS == 5 else _load_plane(planes_ptr, 4, n, live, N)

    first0, second0 = _phase(w0, earlier_w3, earlier_w2, earlier_w1, extra, BITS, 0)
    first1, second1 = _phase(w1, w0, earlier_w3, earlier_w2, extra, BITS, 1)
    first2, second2 = _phase(w2, w1, w0, earlier_w3, later_extra, BITS, 0)
    first3, second3 = _phase(w3, w2, w1, w0, later_extra, BITS, 1)
    return _in_input_order(first0, first1, first2, first3), _in_input_order(second0, second1, second2, second3)
