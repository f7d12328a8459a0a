"""Building a tensor core's operand from pieces, in ways that move nothing between threads."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def side_by_side(a, b):
    """Concatenates two [rows, columns] tiles along the columns. It stays in registers."""
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def halves(words):
    """[rows, columns] of 32 bits -> [rows, 2 * columns] uint16, each low half first. The two stay in one register."""
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
