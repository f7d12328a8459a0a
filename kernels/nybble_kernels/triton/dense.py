"""Products with unquantized weights that cuBLAS cannot do for us: a router's, each head's, and dense experts'."""

# cuBLAS chooses its order of sums by the number of tokens. A router's last bits can change a token's experts, so here
# the order depends on the weight's shape alone, in a step of any size.
#
# Layout: x [M, K] with any row stride; w [N, K] in the dtype of x; y [M, splits, N] fp32, as splits.py describes.
# Work: one program owns BLOCK_N outputs of BLOCK_M tokens over one split of K.
#
# A product by heads takes x [M, H * K] and w [H * N, K] to y [M, H * N], in the dtype of x. A program has a head in
# place of a split. Steps of more than MAX_SMALL_BATCH tokens get taller tiles.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Experts
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap
from nybble_kernels.triton.layers import DenseLayer
from nybble_kernels.triton.numerics import dot, narrow
from nybble_kernels.triton.tiles import MAX_SMALL_BATCH, MAX_SPLITS

_MAX_ROUTER_OUTPUTS = 1024  # more than any model has experts in a layer, and far fewer than a head has tokens
_MIN_SPLIT_INPUTS = 256
_BLOCK_M, _BLOCK_N = 16, 64
_TALL_BLOCK_M = 64
_STEP = tl.constexpr(64)  # inputs at a time. With more, a pipeline of 16-bit tiles would not fit sm_89.


@triton.jit
def multiply_dense(x_ptr, x_live, w_ptr, first, end, n, live, K, STAGES: tl.constexpr):
    """Rows n of a [any, K] weight times some tokens, over the inputs from `first` to `end`. See `multiply_tiles`."""
    w_ptr += n.to(tl.int64)[:, None] * K
    acc = tl.zeros((n.shape[0], x_live.shape[0]), tl.float32)
    for step in tl.range(first // _STEP, tl.cdiv(end, _STEP), num_stages=STAGES):
        k = step * _STEP + tl.arange(0, _STEP)
        x = tl.load(x_ptr + k[:, None], (k < K)[:, None] & x_live[None, :], other=0.0)
        w = tl.load(w_ptr + k[None, :], live[:, None] & (k < K)[None, :], other=0.0)
        acc = dot(w, x, acc)
    return acc


@triton.jit(do_not_specialize=["M"])
def _router_matmul(
    x_ptr, w_ptr, bias_ptr, y_ptr, M, N, K, stride_xm, split_inputs, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    overlap.wait_for_inputs()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    first = split * split_inputs
    end = tl.minimum(first + split_inputs, K)
    y = multiply_dense(x_ptr + m[None, :] * stride_xm, m < M, w_ptr, first, end, n, n < N, K, 4)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, n < tl.where(split == 0, N, 0), other=0.0)[:, None]
    offsets = (m * tl.num_programs(2) + split)[None, :] * N + n[:, None]
    tl.store(y_ptr + offsets, y, (n < N)[:, None] & (m < M)[None, :])


def is_router(layer: object, out_dtype: torch.dtype) -> bool:
    """Whether a product is one for `router_matmul`: of a narrow dense layer, into fp32."""
    return isinstance(layer, DenseLayer) and out_dtype == torch.float32 and layer.shape[0] <= _MAX_ROUTER_OUTPUTS


def router_matmul(x: Tensor, layer: DenseLayer) -> Tensor:
    """As `Backend.linear` into fp32, for x with adjacent columns. The result may be in splits."""
    M, (N, K) = len(x), layer.shape
    split_inputs = _MIN_SPLIT_INPUTS * ceil_div(K, _MIN_SPLIT_INPUTS * MAX_SPLITS)
    num_splits = ceil_div(K, split_inputs)
    y = torch.empty((M, num_splits, N), dtype=torch.float32, device=x.device)
    if y.numel() > 0:
        _router_matmul[ceil_div(M, _BLOCK_M), ceil_div(N, _BLOCK_N), num_splits](
            x, layer.values.contiguous(), layer.bias, y, M, N, K, x.stride(0), split_inputs,
            BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, **overlap.launch_options(),
        )  # fmt: skip
    return y[:, 0] if num_splits == 1 else y.transpose(1, 2)


@triton.jit(do_not_specialize=["M"])
def _head_matmul(x_ptr, w_ptr, y_ptr, M, N, K, stride_xm, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_output, head = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    n = first_output + tl.arange(0, BLOCK_N)
    num_early_rows = tl.where(tl.program_id(0) == 0, tl.minimum(BLOCK_N, N - first_output), 0)
    overlap.prefetch_vector(w_ptr + (head * N + first_output) * K, num_early_rows * K)
    overlap.wait_for_inputs()
    y = multiply_dense(x_ptr + m[None, :] * stride_xm + head * K, m < M, w_ptr, 0, K, head * N + n, n < N, K, 3)
    offsets = (m * tl.num_programs(2) + head)[None, :] * N + n[:, None]
    tl.store(y_ptr + offsets, narrow(y, y_ptr.dtype.element_ty), (n < N)[:, None] & (m < M)[None, :])


def head_matmul(x: Tensor, heads: Experts[DenseLayer]) -> Tensor:
    """As `Backend.head_linear`, for x with adjacent columns."""
    assert isinstance(heads.stacked, DenseLayer) and heads.stacked.bias is None
    M, (N, K) = len(x), heads.shape
    y = torch.empty((M, heads.num_experts * N), dtype=x.dtype, device=x.device)
    if y.numel() > 0:
        is_aligned = N % 16 == K % 16 == 0  # or its copies are narrow, and a tall tile's would spill registers
        block_m = _TALL_BLOCK_M if M > MAX_SMALL_BATCH and is_aligned else _BLOCK_M
        _head_matmul[ceil_div(M, block_m), ceil_div(N, _BLOCK_N), heads.num_experts](
            x, heads.stacked.values.contiguous(), y, M, N, K, x.stride(0),
            BLOCK_M=block_m, BLOCK_N=_BLOCK_N, **overlap.launch_options(),
        )  # fmt: skip
    return y
