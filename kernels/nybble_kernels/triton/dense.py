"""Products with unquantized weights that cuBLAS cannot do for us: a router's, and the loop of dense experts."""

# cuBLAS chooses its order of sums by the number of tokens. A router's last bits can change a token's experts, so here
# the order depends on the weight's shape alone, in a step of any size.
#
# Layout: x [M, K] with any row stride; w [N, K] in the dtype of x; y [M, splits, N] fp32, as splits.py describes.
# Work: one program owns BLOCK_N outputs of BLOCK_M tokens over one split of K.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap
from nybble_kernels.triton.layers import DenseLayer
from nybble_kernels.triton.numerics import dot
from nybble_kernels.triton.tiles import MAX_SPLITS

_MAX_ROUTER_OUTPUTS = 1024  # more than any model has experts in a layer, and far fewer than a head has tokens
_MIN_SPLIT_INPUTS = 256
_BLOCK_M, _BLOCK_N = 16, 64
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
