"""The device-independent bit layout of integer codes.

A row is one little-endian bit stream: code k fills bits [k * bits, (k + 1) * bits). Rows are padded
with zero codes to a whole number of 32-code blocks, so a block is 4 * bits bytes at every width.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK = 32  # codes that are packed, padded and decoded together
WIDTHS = (2, 3, 4, 5, 6, 8)  # the bits of a code that every back end takes
CHUNK_WEIGHTS = 1 << 22
# glibc reuses the memory of a few chunks of this size. Larger ones go back to the OS, and cost page faults each time.
HOST_CHUNK_WEIGHTS = 1 << 21


def ceil_div(a: int, b: int) -> int:
    """Integer division that rounds up."""
    return -(-a // b)


def round_up(count: int, step: int) -> int:
    """The least multiple of `step` that is `count` or more."""
    return ceil_div(count, step) * step


def row_chunks(shape: tuple[int, int], max_weights: int = HOST_CHUNK_WEIGHTS) -> Iterator[slice]:
    """Runs of a matrix's rows, which bound the scratch memory of working on a large one."""
    step = max(1, max_weights // shape[1])
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def packed_bytes(num_codes: int, bits: int) -> int:
    """The bytes of one packed row, with its padding."""
    return round_up(num_codes, BLOCK) * bits // 8


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Bit-pack [N, K] uint8 codes, each below 2 ** bits, into [N, packed_bytes(K, bits)] uint8."""
    padded = codes.new_zeros(len(codes), round_up(codes.shape[1], BLOCK))
    padded[:, : codes.shape[1]] = codes
    if bits == 8:
        return padded
    if bits == 4:  # the usual width needs no strided pass
        pairs = padded.view(torch.int16)
        return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)
    words = padded.view(torch.int64)
    for mask, gap in _merge_steps(bits):
        low = words & mask
        words.bitwise_xor_(low).bitwise_right_shift_(gap).bitwise_or_(low)
    word_bytes = torch.unflatten(padded, 1, (-1, 8))  # the first `bits` of each eight now hold its codes
    return word_bytes[..., :bits].contiguous().flatten(1)


def unpack_codes(packed: Tensor, bits: int, num_codes: int) -> Tensor:
    """Unpack the result of `pack_codes` into [N, num_codes] uint8."""
    if bits == 8:
        return packed.contiguous()[:, :num_codes]
    if bits == 4:
        pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
        pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F)
        return pairs.view(torch.uint8)[:, :num_codes]
    codes = packed.new_zeros(len(packed), packed.shape[1] // bits, 8)
    codes[..., :bits] = packed.unflatten(1, (-1, bits))
    words = codes.view(torch.int64)
    for mask, gap in reversed(_merge_steps(bits)):
        low = words & mask
        words.bitwise_xor_(low).bitwise_left_shift_(gap).bitwise_or_(low)
    return codes.flatten(1)[:, :num_codes]


def _merge_steps(bits: int) -> list[tuple[int, int]]:
    """The mask of the lower runs and the distance of the move, for each step that packs a 64-bit word.

    Eight codes, a byte each, are one word. Three steps close the gaps in it: in each pair of runs of 1, 2 and
    then 4 codes, the upper run moves down to the lower.
    """
    steps = []
    for run in (1, 2, 4):
        run_mask = (1 << run * bits) - 1
        lower_runs = sum(run_mask << start for start in range(0, 64, 16 * run))
        steps.append((lower_runs, run * (8 - bits)))
    return steps
