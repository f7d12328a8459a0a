"""Decodes rows of a packed weight: some for an embedding, or all for cuBLAS to multiply."""

# y[m] = w[ids[m] - first_id], or w[m] without ids. Reference: ReferenceBackend.embed.
#
# Layout: ids [M] int32 or int64; w as in layout.py, so a tied head is stored once; y [M, K].
# Work: one program decodes one tile of BLOCK_M rows. An id outside the table reads nothing and gives zeros.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.dequantize import TILE, load_tile
from nybble_kernels.triton.layout import PlanarWeight
from nybble_kernels.triton.numerics import narrow

_BLOCK_M = 32


@triton.jit(do_not_specialize=["first_id", "M", "N", "groups_per_tile"], do_not_specialize_on_alignment=["ids_ptr"])
def _rows(
    ids_ptr, low_ptr, high_ptr, groups_ptr, gains_ptr, table_ptr, y_ptr, first_id, M, N, K, groups_per_tile,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    num_tiles = tl.cdiv(K, TILE)
    tile = tl.program_id(0) % num_tiles
    m = tl.program_id(0) // num_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    n = m if ids_ptr is None else tl.load(ids_ptr + m, m < M, other=-1) - first_id
    live = (n >= 0) & (n < N)
    if table_ptr is not None:
        ptx.bind_table(table_ptr)
    w = load_tile(
        low_ptr, high_ptr, groups_ptr, table_ptr, tile, groups_per_tile, n, live, N, LOW, HIGH, CODES, GROUPS, DTYPE
    )
    y = narrow(w.to(tl.float32) * tl.load(gains_ptr + n, live, other=0.0)[:, None], DTYPE)
    k = tile * TILE + tl.arange(0, TILE)[None, :]
    tl.store(y_ptr + m.to(tl.int64)[:, None] * K + k, y, (m < M)[:, None] & (k < K))


def packed_rows(ids: Tensor | None, weight: PlanarWeight, first_id: int, dtype: torch.dtype) -> Tensor:
    """As `Backend.embed`: [M] contiguous ids -> [M, K]. Without ids, the whole weight."""
    N, K = weight.num_outputs, weight.num_inputs
    M = N if ids is None else len(ids)
    y = torch.empty((M, K), dtype=dtype, device=weight.low.device)
    if M > 0:
        _rows[(ceil_div(M, _BLOCK_M) * weight.num_tiles,)](
            ids, weight.low, weight.high, weight.groups, weight.gains, weight.table, y,
            first_id, M, N, K, weight.groups_per_tile, **weight.constants, BLOCK_M=_BLOCK_M, **overlap.launch_options(),
        )  # fmt: skip
    return y
