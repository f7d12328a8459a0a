"""Gathers a step's choices of experts into blocks of one expert each, on the device."""

# Token t's choice j is number t * TOP_K + j. A program of the grouped matmul owns one block. The grid cannot depend on
# the routes, so it has as many programs as any routes could need, and those left without a block do nothing.
#
#   few tokens   A block has a row for each token of the step. There is a program for each choice, and the first choice
#                of an expert takes all the others of it. Nothing is sorted, which saves a launch.
#   more         One kernel sorts the choices by expert, for all of a layer's matmuls. Each expert's run of them is cut
#                into blocks, which the programs take in order.
#
#   order  [E + 1 + M * TOP_K] int32   where each expert's run starts, the end of the last, and then the choices
#
# Work of the sort: one program owns an expert. It counts the choices of lower experts and then places its own, so it
# needs no atomics and the sort is stable.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.triton import overlap
from nybble_kernels.triton.tiles import STEP_SIZES

MAX_UNSORTED_TOKENS = STEP_SIZES[0]  # the height of the shortest tile
_SORT_BLOCK = 2048


@triton.jit
def _load_experts(routes_ptr, choice, live, TOP_K: tl.constexpr):
    """The expert of each choice, or -1 where not `live`."""
    return tl.load(routes_ptr + choice // TOP_K * TOP_K + choice, live, other=-1.0).to(tl.int32)


@triton.jit(do_not_specialize=["num_choices"])
def _sort_choices(routes_ptr, order_ptr, num_choices, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    overlap.wait_for_inputs()
    expert, num_experts = tl.program_id(0), tl.num_programs(0)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        live = choice < num_choices
        lower += (live & (_load_experts(routes_ptr, choice, live, TOP_K) < expert)).to(tl.int32)
    place = tl.sum(lower)
    tl.store(order_ptr + expert, place)

    for start in range(0, num_choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        is_own = _load_experts(routes_ptr, choice, choice < num_choices, TOP_K) == expert
        tl.store(order_ptr + num_experts + place + tl.cumsum(is_own.to(tl.int32), 0), choice, is_own)
        place += tl.sum(is_own.to(tl.int32))
    if expert == num_experts - 1:
        tl.store(order_ptr + num_experts, place)


def sort_choices(routes: Tensor, num_experts: int) -> Tensor:
    """The `order` of contiguous routes. It is empty if there are few tokens."""
    num_tokens, top_k = len(routes), routes.shape[1] // 2
    if num_tokens <= MAX_UNSORTED_TOKENS:
        return torch.empty((0,), dtype=torch.int32, device=routes.device)
    order = torch.empty((num_experts + 1 + num_tokens * top_k,), dtype=torch.int32, device=routes.device)
    _sort_choices[(num_experts,)](
        routes, order, num_tokens * top_k, TOP_K=top_k, BLOCK=_SORT_BLOCK, num_warps=8, **overlap.launch_options()
    )
    return order


def count_blocks(num_tokens: int, top_k: int, num_experts: int, block_size: int) -> int:
    """The programs that a step needs. At worst, every chosen expert's last block holds one choice."""
    num_choices = num_tokens * top_k
    if num_tokens <= MAX_UNSORTED_TOKENS:
        return num_choices
    return (num_choices + min(num_experts, num_choices) * (block_size - 1)) // block_size


@triton.jit
def find_unsorted_block(routes_ptr, block, M, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr):
    """Whether that block exists, its expert, its BLOCK_M choices, and which of those are real."""
    token, j = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    expert = _load_experts(routes_ptr, block, block < M * TOP_K, TOP_K)
    experts = tl.load(routes_ptr + token[:, None] * 2 * TOP_K + j, (token < M)[:, None] & (j < TOP_K), other=-1.0)
    own = tl.min(tl.where(experts.to(tl.int32) == expert, j, TOP_K), 1)  # a token's experts are distinct
    choice, live = token * TOP_K + own, own < TOP_K
    return tl.min(tl.where(live, choice, block)) == block, expert, choice, live


@triton.jit
def find_sorted_block(order_ptr, block, E, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):
    """As `find_unsorted_block`."""
    e = tl.arange(0, BLOCK_E)
    starts, ends = tl.load(order_ptr + e, e < E, other=0), tl.load(order_ptr + e + 1, e < E, other=0)
    num_blocks = tl.cdiv(ends - starts, BLOCK_M)
    own_block = block - (tl.cumsum(num_blocks, 0) - num_blocks)  # counted from each expert's first
    is_owner = (own_block >= 0) & (own_block < num_blocks)
    expert = tl.sum(tl.where(is_owner, e, 0))
    start = tl.sum(tl.where(is_owner, starts + own_block * BLOCK_M, 0))
    end = tl.sum(tl.where(is_owner, ends, 0))
    place = start + tl.arange(0, BLOCK_M)
    return start < end, expert, tl.load(order_ptr + E + 1 + place, place < end, other=0), place < end
