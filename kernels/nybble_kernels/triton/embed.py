"""Embedding look-up in a packed table."""

# y[m] = w[ids[m] - first_id], dequantized in fp32 and rounded once. Reference: ReferenceBackend.embed.
#
# Layout: ids [M] int32 or int64; w as in layout.py, so a tied head is stored once; y [M, K].
# Work: one program decodes one tile of BLOCK_M rows. An id outside the table reads nothing and gives zeros.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton.dequantize import load_codes, load_group
from nybble_kernels.triton.layout import PlanarWeight
from nybble_kernels.triton.numerics import narrow

_BLOCK_M = 16


@triton.jit(do_not_specialize=["first_id", "M", "N", "groups_per_tile"], do_not_specialize_on_alignment=["ids_ptr"])
def _embed(
    ids_ptr, low_ptr, high_ptr, groups_ptr, table_ptr, y_ptr, first_id, M, N, K, groups_per_tile,
    LOW: tl.constexpr, HIGH: tl.constexpr, TILE: tl.constexpr, CODES: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tile = tl.program_id(1)
    n = tl.load(ids_ptr + m, m < M, other=-1) - first_id
    live = (n >= 0) & (n < N)
    codes = load_codes(low_ptr, high_ptr, tile, n, live, N, LOW, HIGH, CODES).to(tl.int32)
    scale, zero = load_group(groups_ptr, tile, groups_per_tile, n, live, N, LOW + HIGH)
    if table_ptr is None:
        w = codes.to(tl.float32) - zero
    elif CODES == TILE:
        w = tl.load(table_ptr + codes)
    else:
        w = tl.interleave(tl.load(table_ptr + 2 * codes), tl.load(table_ptr + 2 * codes + 1))
    y = narrow(w * scale, y_ptr.dtype.element_ty)
    k = tile * TILE + tl.arange(0, TILE)[None, :]
    tl.store(y_ptr + m.to(tl.int64)[:, None] * K + k, y, (m < M)[:, None] & (k < K))


def packed_rows(ids: Tensor, weight: PlanarWeight, first_id: int, dtype: torch.dtype) -> Tensor:
    """As `Backend.embed`: [M] contiguous ids -> [M, K]."""
    M, N, K = len(ids), weight.num_outputs, weight.num_inputs
    y = torch.empty((M, K), dtype=dtype, device=ids.device)
    if M > 0:
        _embed[ceil_div(M, _BLOCK_M), weight.num_tiles](
            ids, weight.low, weight.high, weight.groups, weight.exact_table, y,
            first_id, M, N, K, weight.groups_per_tile, **weight.constants, BLOCK_M=_BLOCK_M, enable_fp_fusion=True,
        )  # fmt: skip
    return y
