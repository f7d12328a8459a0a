"""Reading a tile of the planar layout inside a kernel."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _side_by_side(a, b):
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _load_fields(plane_ptr, tile, n, live, N, BITS: tl.constexpr, TILE: tl.constexpr):
    """[len(n), TILE] uint16: one plane's share of each code."""
    WORDS: tl.constexpr = TILE * BITS // 16
    plane_ptr += tl.cast(tile, tl.int64) * N * WORDS
    words = tl.load(plane_ptr + n[:, None] * WORDS + tl.arange(0, WORDS)[None, :], live[:, None], other=0)
    # Each round doubles the fields laid side by side. Joins stay in registers, whereas one shift by a
    # broadcast vector would send every weight through shared memory.
    fields = words.to(tl.uint16)
    for level in tl.static_range(4):
        if BITS << level < 16:
            fields = _side_by_side(fields, fields >> (BITS << level))
    return fields & (2**BITS - 1)


@triton.jit
def load_tile(
    low_ptr, high_ptr, groups_ptr, tile, n, live, N,
    LOW: tl.constexpr, HIGH: tl.constexpr, TILE: tl.constexpr, GROUP_TILES: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """For rows n, code - zero [len(n), TILE] in DTYPE (fp16 or fp32) and the scale [len(n), 1] in fp16.

    Rows that are not `live` are not read, and get the scale 0.
    """
    codes = _load_fields(low_ptr, tile, n, live, N, LOW, TILE)
    if HIGH > 0:
        codes |= _load_fields(high_ptr, tile, n, live, N, HIGH, TILE) << LOW
    # 0x6400 is 1024 in fp16, where the last place is worth 1. So this converts exactly, without the
    # integer-to-float instruction, which runs at a fraction of the rate.
    biased = (codes | 0x6400).to(tl.float16, bitcast=True)

    group = tl.load(groups_ptr + tile // GROUP_TILES * N + n[:, None], live[:, None], other=0)
    if group.dtype.is_fp16():
        scale = group
        centred = (biased - (1024 + 2 ** (LOW + HIGH - 1))).to(DTYPE)
    else:
        scale = group.to(tl.int16).to(tl.float16, bitcast=True)
        zero = (group >> 16).to(tl.int16).to(tl.float16, bitcast=True)
        centred = (biased - 1024).to(DTYPE) - zero.to(DTYPE)  # two steps, as 1024 + zero would lose the fraction
    return centred, scale
