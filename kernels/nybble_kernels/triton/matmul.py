"""The fused dequantize-and-multiply."""

# y = x @ w.T + bias for affine and codebook weights. Reference: ReferenceBackend.linear.
#
# Layout
#   x    [M, K]          fp16 or bf16, with any row stride
#   w    as in layout.py; decoded weights never reach global memory
#   y    [M, N]          fp32 or the dtype of x, summed in fp32; [splits, M, N] fp32 when K is split
#
# Work: one program owns BLOCK_N outputs of BLOCK_M tokens and walks its share of K a tile at a time.
# It computes y.T = w @ x.T, because Hopper's tensor cores take only the left operand from registers.
# The zero is subtracted before the product: q.x - zero * sum(x) would cancel when x has a large mean.
# The scale multiplies each tile's fp32 product, since bf16 could not hold it.
#
#   small batch  Bound by weight reads. K is split to fill the device and a second kernel adds the parts in
#                order. The split does not depend on M, so a token's sums are ordered the same in any small batch.
#   prefill      Bound by arithmetic. Tall tiles decode a weight once for many tokens, and K is whole.
#
# The bias, the type of y and the group size are run-time arguments, which keeps the binaries few.
#
# Limits: offsets that grow with M or with the whole weight are int64; N * G is below 2**31.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import ptx
from nybble_kernels.triton.dequantize import affine_operand, codebook_operand, load_codes, load_group
from nybble_kernels.triton.layout import PlanarWeight
from nybble_kernels.triton.numerics import dot, narrow
from nybble_kernels.triton.tiles import TILES, Tiling

_SUM_BLOCK = 512


@triton.jit
def _store(y_ptr, offsets, values, mask, float32):
    """Stores fp32 values as they are if `float32`, and else rounded to the pointer's type."""
    if float32:
        tl.store(y_ptr.to(tl.pointer_type(tl.float32)) + offsets, values, mask)
    else:
        tl.store(y_ptr + offsets, narrow(values, y_ptr.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["M", "groups_per_tile", "split_tiles", "num_biases", "float32"])
def _matmul(
    x_ptr, low_ptr, high_ptr, groups_ptr, table_ptr, bias_ptr, y_ptr,
    M, N, K, stride_xm, groups_per_tile, split_tiles, num_biases, float32,
    LOW: tl.constexpr, HIGH: tl.constexpr, TILE: tl.constexpr, CODES: tl.constexpr, FINE_ZEROS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    x_ptr += m.to(tl.int64)[None, :] * stride_xm
    if table_ptr is not None:
        ptx.bind_table(table_ptr)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    end = tl.minimum((split + 1) * split_tiles, tl.cdiv(K, TILE))
    for tile in tl.range(split * split_tiles, end, num_stages=STAGES):  # so that scales are fetched ahead too
        k = tile * TILE + tl.arange(0, TILE)[:, None]
        x = tl.load(x_ptr + k, (k < K) & (m < M)[None, :], other=0.0)
        scale, zero = load_group(groups_ptr, tile, groups_per_tile, n, n < N, N, LOW + HIGH)
        if table_ptr is None:
            w, gain = affine_operand(low_ptr, high_ptr, tile, n, n < N, N, zero, LOW, HIGH, TILE, FINE_ZEROS, DTYPE)
            scale *= gain
        else:
            codes = load_codes(low_ptr, high_ptr, tile, n, n < N, N, LOW, HIGH, CODES)
            w = codebook_operand(codes, table_ptr, DTYPE)
        acc += dot(w, x, None) * scale

    acc += tl.load(bias_ptr + n, n < num_biases, other=0.0)[:, None]
    offsets = (split * M + m).to(tl.int64)[None, :] * N + n[:, None]
    _store(y_ptr, offsets, acc, (n < N)[:, None] & (m < M)[None, :], float32)


@triton.jit(do_not_specialize=["M", "num_splits", "num_biases", "float32"])
def _sum_splits(parts_ptr, bias_ptr, y_ptr, M, N, num_splits, num_biases, float32, BLOCK: tl.constexpr):
    m = tl.program_id(0)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in range(num_splits):
        acc += tl.load(parts_ptr + (split * M + m) * N + n, n < N, other=0.0)
    acc += tl.load(bias_ptr + n, n < num_biases, other=0.0)
    _store(y_ptr, m * N + n, acc, n < N, float32)


def packed_matmul(x: Tensor, weight: PlanarWeight, bias: Tensor, tiling: Tiling, *, float32: bool) -> Tensor:
    """As `Backend.linear`: [M, K] with adjacent columns -> [M, N]. `bias` is [N] fp32, or empty."""
    M, N, K = len(x), weight.num_outputs, weight.num_inputs
    assert x.shape[1] == K
    y = torch.empty((M, N), dtype=torch.float32 if float32 else x.dtype, device=x.device)
    if y.numel() == 0:
        return y
    tile, num_splits = tiling.for_tokens(M)
    split_tiles = ceil_div(weight.num_tiles, num_splits)
    num_splits = ceil_div(weight.num_tiles, split_tiles)
    is_split = num_splits > 1
    if is_split:  # the parts are fp32, and their sum adds the bias
        parts = torch.empty((num_splits, M, N), dtype=torch.float32, device=x.device)
        num_biases = 0
    else:
        parts = y
        num_biases = len(bias)
    # The 2-bit loop would spill a few bytes on sm_89.
    is_tight = weight.bits == 2 and tile == TILES["16x128"]
    registers = ptx.register_limit(255) if is_tight else {}
    _matmul[ceil_div(M, tile.tokens), ceil_div(N, tile.outputs), num_splits](
        x, weight.low, weight.high, weight.groups, weight.table, bias, parts.view(x.dtype),
        M, N, K, x.stride(0), weight.groups_per_tile, split_tiles, num_biases, int(float32 or is_split),
        **weight.constants, FINE_ZEROS=weight.fine_zeros, BLOCK_M=tile.tokens, BLOCK_N=tile.outputs,
        STAGES=tile.num_stages, num_warps=tile.num_warps, enable_fp_fusion=True, **registers,
    )  # fmt: skip
    if is_split:
        _sum_splits[M, ceil_div(N, _SUM_BLOCK)](
            parts, bias, y.view(x.dtype), M, N, num_splits, len(bias), int(float32),
            BLOCK=_SUM_BLOCK, enable_fp_fusion=True,
        )  # fmt: skip
    return y
