"""The device-independent bit layout of integer codes.

A row is one little-endian bit stream: code k fills bits [k * bits, (k + 1) * bits). Rows are padded
with zero codes to a whole number of 32-code blocks, so a block is 4 * bits bytes at every width.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
WIDTHS = (2, 3, 4, 5, 6, 8)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def packed_bytes(num_codes: int, bits: int) -> int:
    return ceil_div(num_codes, BLOCK) * BLOCK * bits // 8


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[N, K] uint8, each below 2**bits -> [N, packed_bytes(K, bits)] uint8."""
    codes = pad(codes, (0, -codes.shape[1] % BLOCK))
    return _regroup(codes, bits, 8, count_in=8, count_out=bits)


def unpack_codes(packed: Tensor, bits: int, num_codes: int) -> Tensor:
    """The inverse of `pack_codes`."""
    return _regroup(packed, 8, bits, count_in=bits, count_out=8)[:, :num_codes]


def _regroup(fields: Tensor, bits_in: int, bits_out: int, *, count_in: int, count_out: int) -> Tensor:
    """Cut each run of `count_in` fields into `count_out` fields of another width. Eight codes fill whole bytes."""
    if bits_in == bits_out:
        return fields.contiguous()
    runs = fields.unflatten(1, (-1, count_in))
    out = runs.new_zeros((*runs.shape[:2], count_out))
    for i in range(count_in):
        for j in range(i * bits_in // bits_out, ((i + 1) * bits_in - 1) // bits_out + 1):
            shift = i * bits_in - j * bits_out
            out[..., j] |= runs[..., i] << shift if shift >= 0 else runs[..., i] >> -shift
    return torch.bitwise_and(out, (1 << bits_out) - 1).flatten(1)
