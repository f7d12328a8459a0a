"""The matmul of each token with the weights of its own experts."""

# y[t, j] = x[t] @ w[e].T + bias[e], where e is token t's choice j. Reference: ReferenceBackend.expert_linear.
#
# Layout
#   x    [M, K], or [M, TOP_K * K] if each choice has its own input; fp16 or bf16, with any row stride
#   w    one matrix of E * N rows, expert after expert: dense, or as in layout.py
#   y    [M, TOP_K * N] in the dtype of x; [M, splits, TOP_K * N] fp32 when K is split
#
# Work: one program owns BLOCK_N outputs of a block of one expert's choices (choices.py), and runs the loop of the plain
# matmul on them. It gathers its rows of x and scatters its rows of y, so no activation is ever moved into sorted order.
# An expert that no token chose is not read. One with several blocks has neighbouring programs, which share its
# weights through the L2 cache.
#
# In a small batch K is split by the shapes alone, and a column of a tensor-core product does not depend on the others.
# So a token's bits depend neither on its batch nor on its place in a block.
#
# Limits: those of matmul.py, for the stacked matrix. Offsets into the codes and into a dense weight are int64.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from bisect import bisect_left
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Experts
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import layout, overlap, ptx
from nybble_kernels.triton.choices import MAX_UNSORTED_TOKENS, count_blocks, find_sorted_block, find_unsorted_block
from nybble_kernels.triton.dense import multiply_dense
from nybble_kernels.triton.dequantize import TILE
from nybble_kernels.triton.layers import DenseLayer, Layer
from nybble_kernels.triton.matmul import multiply_tiles, prefetch_weights, registers
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.tiles import MAX_SMALL_BATCH, MAX_SPLITS, STEP_SIZES, TILES, Card, Tile

_PREFETCH_BYTES = 12 << 20  # 4 microseconds of an H100's memory, by its datasheet
_MIN_SPLIT_INPUTS = 512  # shorter runs spend their time filling the load pipeline
_PROGRAMS_PER_SM = 2  # for one token. Gate and up run side by side, and a larger batch pays for every split too.

# What a launch needs from the one just before it, beside which it may start (overlap.py).
Needs = Literal["routes", "x", "nothing"]


@triton.jit(
    do_not_specialize=[
        "M", "E", "groups_per_tile", "split_tiles", "prefetch_tiles", "num_biases", "float32", "needs_routes", "joins",
    ]
)  # fmt: skip
def _grouped_matmul(
    x_ptr, routes_ptr, order_ptr, y_ptr, dense_ptr, low_ptr, high_ptr, groups_ptr, gains_ptr, table_ptr, bias_ptr,
    M, E, N, K, num_rows, stride_xm, stride_choice,
    groups_per_tile, split_tiles, prefetch_tiles, num_biases, float32, needs_routes, joins,
    LOW: tl.constexpr, HIGH: tl.constexpr, CODES: tl.constexpr, GROUPS: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    if needs_routes:
        overlap.wait_for_inputs()
    if order_ptr is None:
        has_block, expert, choice, x_live = find_unsorted_block(
            routes_ptr, tl.program_id(0), M, TOP_K, BLOCK_K, BLOCK_M
        )
    else:
        has_block, expert, choice, x_live = find_sorted_block(order_ptr, tl.program_id(0), E, BLOCK_E, BLOCK_M)
    first_column = tl.program_id(1) * BLOCK_N
    first_row = expert * N + first_column
    split = tl.program_id(2)
    first_tile = split * split_tiles
    end = tl.minimum(first_tile + split_tiles, tl.cdiv(K, TILE))

    if dense_ptr is None:
        early_end = tl.where(has_block, tl.minimum(end, first_tile + prefetch_tiles), 0)
        prefetch_weights(
            low_ptr, high_ptr, groups_ptr, groups_per_tile, first_tile, early_end,
            first_row, tl.minimum(BLOCK_N, N - first_column), num_rows, LOW, HIGH, CODES, GROUPS, THREADS,
        )  # fmt: skip
    if joins:
        overlap.release_next()
    else:
        overlap.wait_for_inputs()

    if has_block:
        column, n = first_column + tl.arange(0, BLOCK_N), first_row + tl.arange(0, BLOCK_N)
        live = column < N
        token, j = (choice // TOP_K).to(tl.int64), choice % TOP_K
        inputs_ptr = x_ptr + (token * stride_xm + j * stride_choice)[None, :]
        if dense_ptr is None:
            y = multiply_tiles(
                inputs_ptr, x_live, low_ptr, high_ptr, groups_ptr, table_ptr, groups_per_tile, first_tile, end,
                n, live, num_rows, K, LOW, HIGH, CODES, GROUPS, STAGES,
            )  # fmt: skip
            y *= tl.load(gains_ptr + n, live, other=0.0)[:, None]
        else:
            stop = tl.minimum(end * TILE, K)
            y = multiply_dense(inputs_ptr, x_live, dense_ptr, first_tile * TILE, stop, n, live, K, STAGES)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + n, live & (n < tl.where(split == 0, num_biases, 0)), other=0.0)[:, None]

        offsets = ((token * tl.num_programs(2) + split) * TOP_K + j)[None, :] * N + column[:, None]
        is_stored = live[:, None] & x_live[None, :]
        if float32:
            tl.store(y_ptr.to(tl.pointer_type(tl.float32)) + offsets, y, is_stored)
        else:
            tl.store(y_ptr + offsets, narrow(y, DTYPE), is_stored)
    is_first = tl.program_id(0) + tl.program_id(1) + split == 0
    if (joins != 0) & is_first:  # so that this kernel ends after the one that it joined
        overlap.wait_for_inputs()


def _fits(tile: Tile, experts: Experts[Layer], card: Card) -> bool:
    """As `Tile.fits`, with fewer registers to spare: this kernel also holds each column's choice."""
    layer = experts.stacked
    if any(size % 16 for size in experts.shape):  # its copies are narrow, and many
        return tile.outputs == 64
    if isinstance(layer, DenseLayer):
        return tile.tokens <= MAX_SMALL_BATCH or card.is_hopper
    weight = layer.weight
    if weight.format.startswith("singles") and not card.is_hopper:  # which hold an address for each weight
        return tile.tokens <= MAX_UNSORTED_TOKENS and tile.fits(card, weight)
    return tile.fits(card, weight) and (tile.tokens <= MAX_SMALL_BATCH or weight.table is None)


def choose_tile(experts: Experts[Layer], top_k: int, num_tokens: int, card: Card) -> Tile:
    """The shortest tile that holds an average expert's choices, or else the tallest.

    Steps of one of STEP_SIZES share it, so that capturing compiles every binary.
    """
    fitting = [tile for tile in TILES.values() if _fits(tile, experts, card)]
    index = bisect_left(STEP_SIZES, num_tokens)
    step_size = STEP_SIZES[index] if index < len(STEP_SIZES) else 2 * STEP_SIZES[-1]
    for tile in fitting:
        if tile.tokens * experts.num_experts >= step_size * top_k:
            return tile
    return max(fitting, key=lambda tile: tile.tokens)


def count_splits(experts: Experts[Layer], top_k: int, num_tokens: int, card: Card) -> int:
    """The splits of K: in any small batch, those with which one token's experts fill the card."""
    if num_tokens > MAX_SMALL_BATCH:
        return 1
    num_outputs, num_inputs = experts.shape
    num_programs = top_k * ceil_div(num_outputs, choose_tile(experts, top_k, 1, card).outputs)
    filling = _PROGRAMS_PER_SM * card.num_sms // max(1, num_programs)
    return max(1, min(MAX_SPLITS, num_inputs // _MIN_SPLIT_INPUTS, filling))


def grouped_matmul(
    x: Tensor, experts: Experts[Layer], routes: Tensor, order: Tensor, card: Card, needs: Needs = "routes"
) -> Tensor:
    """As `Backend.expert_linear`, for x with adjacent columns, contiguous routes and their `sort_choices`.

    The result may be in splits. A launch that `needs` nothing joins the one before it, as in `packed_matmul`.
    """
    M, E, (N, K), top_k = len(x), experts.num_experts, experts.shape, routes.shape[1] // 2
    num_tiles = ceil_div(K, layout.TILE)
    tile = choose_tile(experts, top_k, M, card)
    split_tiles = ceil_div(num_tiles, count_splits(experts, top_k, M, card))
    num_splits = ceil_div(num_tiles, split_tiles)
    y = torch.empty((M, num_splits, top_k * N), dtype=torch.float32 if num_splits > 1 else x.dtype, device=x.device)
    if y.numel() > 0:
        is_sorted = M > MAX_UNSORTED_TOKENS
        most_bytes_read = ceil_div(experts.nbytes * min(E, M * top_k), E)
        # Weights can be fetched during the wait only if the routes are known before it.
        prefetch_tiles = 0 if needs == "routes" else ceil_div(split_tiles * _PREFETCH_BYTES, most_bytes_read)
        _grouped_matmul[count_blocks(M, top_k, E, tile.tokens), ceil_div(N, tile.outputs), num_splits](
            x, routes, order if is_sorted else None, y.view(x.dtype), **_weight_arguments(experts.stacked, tile),
            M=M, E=E, N=N, K=K, num_rows=E * N, stride_xm=x.stride(0), stride_choice=0 if x.shape[1] == K else K,
            split_tiles=split_tiles, prefetch_tiles=prefetch_tiles, float32=int(num_splits > 1),
            needs_routes=int(needs == "routes"), joins=int(needs == "nothing"),
            TOP_K=top_k, BLOCK_K=triton.next_power_of_2(top_k), BLOCK_E=triton.next_power_of_2(E),
            BLOCK_M=tile.tokens, BLOCK_N=tile.outputs, STAGES=tile.num_stages, THREADS=32 * tile.num_warps,
            num_warps=tile.num_warps, **overlap.launch_options(),
        )  # fmt: skip
    return y[:, 0] if num_splits == 1 else y.transpose(1, 2)


def _weight_arguments(layer: Layer, tile: Tile) -> dict[str, Any]:
    """The kernel's arguments and launch options that depend on the type of the weight."""
    bias = {"bias_ptr": layer.bias, "num_biases": 0 if layer.bias is None else len(layer.bias)}
    # A tall tile has an SM to itself whatever its registers, so it may as well have all that it can use.
    limit = ptx.register_limit(255) if tile.tokens > MAX_UNSORTED_TOKENS else {}
    if isinstance(layer, DenseLayer):
        packed = ("low_ptr", "high_ptr", "groups_ptr", "gains_ptr", "table_ptr", "LOW", "HIGH", "CODES", "GROUPS")
        return bias | limit | dict.fromkeys(packed) | {"dense_ptr": layer.values.contiguous(), "groups_per_tile": 0}
    weight = layer.weight
    planes = {"low_ptr": weight.low, "high_ptr": weight.high, "groups_ptr": weight.groups}
    rest = {"gains_ptr": weight.gains, "table_ptr": weight.table, "groups_per_tile": weight.groups_per_tile}
    return {"dense_ptr": None, **bias, **planes, **rest, **weight.constants, **registers(weight, tile), **limit}
