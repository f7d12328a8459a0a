"""The fused dequantize-and-multiply."""

# y = x @ w.T + bias for affine weights. Reference: ReferenceBackend.linear.
#
# Layout
#   x    [M, K]          fp16 or bf16, with any row stride
#   w    as in layout.py; decoded weights never reach global memory
#   y    [M, N]          fp32 or the dtype of x, summed in fp32; [splits, M, N] fp32 when K is split
#
# Work: one program owns BLOCK_N outputs of BLOCK_M tokens and walks its share of K a tile at a time.
# It computes y.T = w @ x.T, because Hopper's tensor cores take only the left operand from registers.
# The zero is subtracted before the product: q.x - zero * sum(x) would cancel when x has a large mean.
#
#   small batch  Bound by weight reads. K is split to fill the device and a second kernel adds the parts in
#                order. Scales multiply each tile's fp32 product. Nothing but the grid depends on M, so a
#                token's sums are ordered the same in any small batch.
#   prefill      Bound by arithmetic. Scales multiply the weights, which saves a second accumulator.
#
# Limits: offsets that grow with M or with the whole weight are int64; N * G is below 2**31.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton.dequantize import load_tile
from nybble_kernels.triton.layout import PlanarLayer
from nybble_kernels.triton.numerics import dot, narrow

MAX_SMALL_BATCH = 64  # about where a 4-bit layer stops being bound by memory on an H100

# A prefill tile of 128 tokens spills registers on sm_89 at 5 and 6 bits.
_SMALL_BATCH = {"BLOCK_M": 16, "BLOCK_N": 64, "SCALE_AFTER": True, "num_warps": 4, "num_stages": 3}
_PREFILL = {"BLOCK_M": 64, "BLOCK_N": 128, "SCALE_AFTER": False, "num_warps": 8, "num_stages": 3}
_TARGET_PROGRAMS = 512  # about four for each of an H100's 132 SMs
_MIN_SPLIT_INPUTS = 512  # shorter runs spend their time filling the load pipeline
_SUM_BLOCK = 512


@triton.jit(do_not_specialize=["M", "split_tiles"])
def _matmul(
    x_ptr, low_ptr, high_ptr, groups_ptr, bias_ptr, y_ptr, M, N, K, stride_xm, split_tiles,
    LOW: tl.constexpr, HIGH: tl.constexpr, TILE: tl.constexpr, GROUP_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SCALE_AFTER: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    DECODED: tl.constexpr = tl.float32 if DTYPE.is_bf16() else tl.float16  # bf16 cannot hold a zero or a scale
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    x_ptr += m.to(tl.int64)[None, :] * stride_xm

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for tile in range(split * split_tiles, tl.minimum((split + 1) * split_tiles, tl.cdiv(K, TILE))):
        k = tile * TILE + tl.arange(0, TILE)[:, None]
        x = tl.load(x_ptr + k, (k < K) & (m < M)[None, :], other=0.0)
        w, scale = load_tile(low_ptr, high_ptr, groups_ptr, tile, n, n < N, N, LOW, HIGH, TILE, GROUP_TILES, DECODED)
        if SCALE_AFTER:
            acc += dot(narrow(w, DTYPE), x, None) * scale.to(tl.float32)
        else:
            acc = dot(narrow(w * scale.to(DECODED), DTYPE), x, acc)

    if bias_ptr is not None:
        acc += tl.load(bias_ptr + n, n < N, other=0.0)[:, None]
    y_ptr += (split * M + m).to(tl.int64)[None, :] * N + n[:, None]
    tl.store(y_ptr, narrow(acc, y_ptr.dtype.element_ty), (n < N)[:, None] & (m < M)[None, :])


@triton.jit(do_not_specialize=["M", "num_splits"])
def _sum_splits(parts_ptr, bias_ptr, y_ptr, M, N, num_splits, BLOCK: tl.constexpr):
    m = tl.program_id(0)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in range(num_splits):
        acc += tl.load(parts_ptr + (split * M + m) * N + n, n < N, other=0.0)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + n, n < N, other=0.0)
    tl.store(y_ptr + m * N + n, narrow(acc, y_ptr.dtype.element_ty), n < N)


def _count_splits(layer: PlanarLayer) -> int:
    """How many runs the small-batch form cuts K into. It depends on the weight's shape alone."""
    wanted = _TARGET_PROGRAMS // ceil_div(layer.num_outputs, _SMALL_BATCH["BLOCK_N"])
    return max(1, min(wanted, layer.num_inputs // _MIN_SPLIT_INPUTS))


def affine_matmul(x: Tensor, layer: PlanarLayer, out_dtype: torch.dtype) -> Tensor:
    """[M, K] with adjacent columns -> [M, N]."""
    M, N, K = len(x), layer.num_outputs, layer.num_inputs
    assert x.shape[1] == K
    y = torch.empty((M, N), dtype=out_dtype, device=x.device)
    if y.numel() == 0:
        return y
    form, num_splits = (_SMALL_BATCH, _count_splits(layer)) if M <= MAX_SMALL_BATCH else (_PREFILL, 1)
    whole = num_splits == 1
    parts = y if whole else torch.empty((num_splits, M, N), dtype=torch.float32, device=x.device)
    _matmul[ceil_div(M, form["BLOCK_M"]), ceil_div(N, form["BLOCK_N"]), num_splits](
        x, layer.low, layer.high, layer.groups, layer.bias if whole else None, parts,
        M, N, K, x.stride(0), ceil_div(layer.num_tiles, num_splits),
        **layer.constants, **form, enable_fp_fusion=True,
    )  # fmt: skip
    if not whole:
        grid = M, ceil_div(N, _SUM_BLOCK)
        _sum_splits[grid](parts, layer.bias, y, M, N, num_splits, BLOCK=_SUM_BLOCK, enable_fp_fusion=True)
    return y
