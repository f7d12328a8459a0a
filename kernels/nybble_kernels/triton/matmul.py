"""The fused dequantize-and-multiply."""

# y = x @ w.T + bias for affine, codebook and trellis weights. Reference: ReferenceBackend.linear.
#
# Layout
#   x    [M, K]          fp16 or bf16, with any row stride
#   w    as in layout.py; decoded weights never reach global memory
#   y    [M, N]          fp32 or the dtype of x, summed in fp32; [M, splits, N] fp32 when K is split
#
# Work: one program owns BLOCK_N outputs of BLOCK_M tokens and walks its share of K a tile at a time.
# It computes y.T = w @ x.T, because Hopper's tensor cores take only the left operand from registers.
#
#   small batch  Bound by weight reads. K is split to fill the device, and the kernel that reads y adds the splits in
#                order. The split does not depend on M, so a token's sums are ordered the same in any small batch.
#   prefill      Bound by arithmetic. Tall tiles decode a weight once for many tokens.
#
# The bias, the type of y and the size of long groups are run-time arguments, which keeps the binaries few.
#
# Limits: offsets that grow with M or with the whole weight are int64; N * G is below 2**31.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.dequantize import TILE, load_tile
from nybble_kernels.triton.layout import PlanarWeight
from nybble_kernels.triton.numerics import dot, narrow
from nybble_kernels.triton.tiles import Tile
from nybble_kernels.triton.trellis_decode import PLANE_WORDS

_PREFETCH_BYTES = 12 << 20  # 4 microseconds of an H100's memory, by its datasheet


@triton.jit
def _prefetch_rows(tensor_ptr, tiles, live, first_row, num_rows, N, WIDTH: tl.constexpr):
    """Asks for some rows of each of the `live` tiles of a [tiles, N, WIDTH] tensor."""
    overlap.prefetch(tensor_ptr + (tiles.to(tl.int64) * N + first_row) * WIDTH, num_rows * WIDTH, live)


@triton.jit
def prefetch_weights(
    low_ptr, high_ptr, groups_ptr, groups_per_tile, first_tile, end, first_row, num_rows, N,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Asks for some rows of the tiles from `first_tile` to `end` to be brought into the L2 cache, a tile a thread."""
    tiles = first_tile + tl.arange(0, THREADS)
    live = tiles < end
    if low_ptr.dtype.element_ty.is_int32():  # trellis symbols
        for plane in tl.static_range(LOW):
            _prefetch_rows(low_ptr, tiles * LOW + plane, live, first_row, num_rows, N, PLANE_WORDS)
    else:
        _prefetch_rows(low_ptr, tiles, live, first_row, num_rows, N, CODES * LOW // 16)
    if HIGH > 0:
        _prefetch_rows(high_ptr, tiles, live, first_row, num_rows, N, CODES * HIGH // 16)
    _prefetch_rows(groups_ptr, tiles.to(tl.int64) * groups_per_tile >> 30, live, first_row, num_rows, N, GROUPS)


@triton.jit
def multiply_tiles(
    x_ptr, x_live, low_ptr, high_ptr, groups_ptr, table_ptr, groups_per_tile, first_tile, end, n, live, N, K,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Rows n times some tokens over the tiles from `first_tile` to `end`, as [len(n), tokens] fp32 before the gains.

    `x_ptr` is [1, tokens], and points at each token's first input. `x_live` and `live` mask the tokens and the rows.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    if table_ptr is not None:
        ptx.bind_table(table_ptr)
    # Decoding beside an unfinished product takes spare registers, and a move for each. A short product is not worth it.
    WAITS: tl.constexpr = low_ptr.dtype.element_ty.is_int32() and x_live.shape[0] <= 16
    acc = tl.zeros((n.shape[0], x_live.shape[0]), tl.float32)
    for tile in tl.range(first_tile, end, num_stages=STAGES):
        k = tile * TILE + tl.arange(0, TILE)[:, None]
        x = tl.load(x_ptr + k, (k < K) & x_live[None, :], other=0.0)
        w = load_tile(
            low_ptr, high_ptr, groups_ptr, table_ptr, tile, groups_per_tile, n, live, N,
            LOW, HIGH, CODES, GROUPS, DTYPE,
        )  # fmt: skip
        acc = ptx.finish_products(dot(w, x, acc), WAITS)
    return acc


@triton.jit(
    do_not_specialize=["M", "groups_per_tile", "split_tiles", "prefetch_tiles", "num_biases", "float32", "joins"]
)
def _matmul(
    x_ptr, low_ptr, high_ptr, groups_ptr, gains_ptr, table_ptr, bias_ptr, y_ptr,
    M, N, K, stride_xm, groups_per_tile, split_tiles, prefetch_tiles, num_biases, float32, joins,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    first_row = tl.program_id(1) * BLOCK_N
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = first_row + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    first_tile = split * split_tiles
    end = tl.minimum(first_tile + split_tiles, tl.cdiv(K, TILE))

    early_end = tl.where(tl.program_id(0) == 0, tl.minimum(end, first_tile + prefetch_tiles), 0)
    prefetch_weights(
        low_ptr, high_ptr, groups_ptr, groups_per_tile, first_tile, early_end,
        first_row, tl.minimum(BLOCK_N, N - first_row), N, LOW, HIGH, CODES, GROUPS, THREADS,
    )  # fmt: skip
    if joins:
        overlap.release_next()
    else:
        overlap.wait_for_inputs()

    gain = tl.load(gains_ptr + n, n < N, other=0.0)
    bias = tl.load(bias_ptr + n, n < tl.where(split == 0, num_biases, 0), other=0.0)
    x_ptr += m.to(tl.int64)[None, :] * stride_xm
    acc = multiply_tiles(
        x_ptr, m < M, low_ptr, high_ptr, groups_ptr, table_ptr, groups_per_tile, first_tile, end, n, n < N, N, K,
        LOW, HIGH, CODES, GROUPS, STAGES,
    )  # fmt: skip

    y = acc * gain[:, None] + bias[:, None]
    offsets = (m.to(tl.int64) * tl.num_programs(2) + split)[None, :] * N + n[:, None]
    live = (n < N)[:, None] & (m < M)[None, :]
    if float32:
        tl.store(y_ptr.to(tl.pointer_type(tl.float32)) + offsets, y, live)
    else:
        tl.store(y_ptr + offsets, narrow(y, DTYPE), live)
    is_first = tl.program_id(0) + tl.program_id(1) + split == 0
    if (joins != 0) & is_first:  # so that this kernel ends after the one that it joined
        overlap.wait_for_inputs()


def registers(weight: PlanarWeight, tile: Tile) -> dict[str, int]:
    """The launch options that keep `multiply_tiles` from spilling."""
    # Look-ups would spill a few bytes on sm_80 and sm_89, except those of pairs in a short tile.
    is_tight = weight.table is not None and (tile.tokens > 16 or weight.format.startswith("singles"))
    return ptx.register_limit(255) if is_tight else {}


def packed_matmul(
    x: Tensor, weight: PlanarWeight, bias: Tensor, tile: Tile, num_splits: int, *, float32: bool, joins: bool = False
) -> Tensor:
    """As `Backend.linear`, for [M, K] with adjacent columns. `bias` is [N] fp32, or empty.

    The result is [M, N] if K stays whole. Otherwise it is the splits that splits.py describes, yet to be added.
    With `joins` it runs beside the launch before it, which must be one of these that does not write x.
    """
    M, N, K = len(x), weight.num_outputs, weight.num_inputs
    assert x.shape[1] == K
    split_tiles = ceil_div(weight.num_tiles, num_splits)
    num_splits = ceil_div(weight.num_tiles, split_tiles)
    float32 = float32 or num_splits > 1
    y = torch.empty((M, num_splits, N), dtype=torch.float32 if float32 else x.dtype, device=x.device)
    if y.numel() > 0:
        prefetch_tiles = ceil_div(split_tiles * _PREFETCH_BYTES, weight.nbytes)
        _matmul[ceil_div(M, tile.tokens), ceil_div(N, tile.outputs), num_splits](
            x, weight.low, weight.high, weight.groups, weight.gains, weight.table, bias, y.view(x.dtype),
            M, N, K, x.stride(0), weight.groups_per_tile, split_tiles, prefetch_tiles,
            len(bias), int(float32), int(joins),
            **weight.constants, BLOCK_M=tile.tokens, BLOCK_N=tile.outputs, STAGES=tile.num_stages,
            THREADS=32 * tile.num_warps, num_warps=tile.num_warps,
            **overlap.launch_options(), **registers(weight, tile),
        )  # fmt: skip
    return y[:, 0] if num_splits == 1 else y.transpose(1, 2)
