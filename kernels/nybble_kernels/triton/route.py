"""Chooses each token's experts."""

# Reference: reference/experts.py. routing.py gives the rule.
#
# Layout: logits [M, E] fp32 with any row stride, or their splits; routes [M, 2 * TOP_K] fp32.
# Work: one program holds a token's logits as [groups, experts of a group], and takes the best one TOP_K times.
#
# A padding token of a graph takes the first token's logits. Its own would choose experts that no request needs,
# and the step would read their weights.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.routing import SUM_EPS, Routing
from nybble_kernels.triton import overlap, splits
from nybble_kernels.triton.splits import load_activations

_SUM_EPS = tl.constexpr(SUM_EPS)
_NO_INDEX = tl.constexpr(2**30)
_LOGITS_PER_WARP = 256  # one warp needs no shared memory for its reductions


@triton.jit
def _nan_last(ranks):
    return tl.where(ranks == ranks, ranks, float("-inf"))


@triton.jit
def _places(ranks, index, live, COUNT: tl.constexpr):
    """Each element's place among the best COUNT `live` ones, or COUNT. Of equals the lowest index is first."""
    place = tl.full(ranks.shape, COUNT, tl.int32)
    for turn in range(COUNT):
        is_left = live & (place == COUNT)
        best = tl.max(tl.where(is_left, ranks, float("-inf")))
        winner = tl.min(tl.where(is_left & (ranks == best), index, _NO_INDEX))
        place = tl.where(is_left & (index == winner), turn, place)
    return place


@triton.jit
def _keep_best_groups(ranks, group, member, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """The ranks, with -inf outside the best groups. A group counts as the sum of its two best."""
    best = tl.max(ranks, 1, keep_dims=True)
    leader = tl.min(tl.where(ranks == best, member, _NO_INDEX), 1, keep_dims=True)
    second = tl.max(tl.where(member == leader, float("-inf"), ranks), 1, keep_dims=True)
    place = _places(_nan_last(best + second), group, group < GROUPS, TOP_GROUPS)
    return tl.where(place < TOP_GROUPS, ranks, float("-inf"))


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _route(
    logits_ptr, positions_ptr, bias_ptr, scales_ptr, routes_ptr, stride_logits, split_logits, scale,
    SPLITS: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    source = token
    if positions_ptr is not None:
        source = tl.where(tl.load(positions_ptr + token) < 0, 0, token)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    expert = group * GROUP_SIZE + member
    live = (group < GROUPS) & (member < GROUP_SIZE)
    logits = load_activations(logits_ptr + source * stride_logits + expert, live, split_logits, SPLITS, tl.float32)

    if SOFTMAX:
        logits = tl.where(live, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(_nan_last(logits)))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    ranks = scores
    if bias_ptr is not None:
        ranks += tl.load(bias_ptr + expert, live, other=0.0)
    ranks = tl.where(live, _nan_last(ranks), float("-inf"))
    if GROUPS > 1:
        ranks = _keep_best_groups(ranks, group, member, GROUPS, TOP_GROUPS)
    place = _places(ranks, expert, live, TOP_K)
    is_chosen = place < TOP_K

    weights = tl.where(is_chosen, scores, 0.0)
    if NORMALIZE:
        weights /= tl.sum(weights) + _SUM_EPS
    weights *= scale
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + expert, live, other=0.0)
    routes_ptr += token * 2 * TOP_K + place
    tl.store(routes_ptr, expert.to(tl.float32), is_chosen)
    tl.store(routes_ptr + TOP_K, weights, is_chosen)


def route(logits: Tensor, routing: Routing, positions: Tensor | None) -> Tensor:
    """As `Backend.route`, for logits with adjacent columns. A negative entry of `positions` marks padding."""
    M, E = logits.shape[:2]
    assert positions is None or len(positions) == M
    routes = torch.empty((M, 2 * routing.top_k), dtype=torch.float32, device=logits.device)
    if M == 0:
        return routes
    bias = None if routing.selection_bias is None else routing.selection_bias.contiguous()
    scales = None if routing.expert_scales is None else routing.expert_scales.contiguous()
    group_size = E // routing.num_groups
    block_groups, block_size = triton.next_power_of_2(routing.num_groups), triton.next_power_of_2(group_size)
    _route[(M,)](
        logits, positions, bias, scales, routes, *splits.strides(logits), float(routing.scale),
        SPLITS=splits.count(logits), SOFTMAX=routing.scoring == "softmax", NORMALIZE=routing.normalize,
        TOP_K=routing.top_k, GROUPS=routing.num_groups, TOP_GROUPS=routing.top_groups, GROUP_SIZE=group_size,
        BLOCK_GROUPS=block_groups, BLOCK_SIZE=block_size,
        num_warps=min(16, max(1, block_groups * block_size // _LOGITS_PER_WARP)), **overlap.launch_options(),
    )  # fmt: skip
    return routes
