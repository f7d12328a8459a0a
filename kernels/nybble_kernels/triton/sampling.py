"""Draws a token from each row of logits, without sorting them."""

# Reference: reference/sampling.py. Weights are probabilities relative to the likeliest token's, so each filter
# is a least weight to keep. For top-k it is the largest weight at or above which k tokens lie, and for top-p the
# largest at or above which that share of the mass lies. One bisection finds either.
#
# Layout: logits [rows, V] fp32 with any row stride; draws [rows, 5] fp32, the fields of a `Draw`;
# weights [rows, V] fp32 scratch; tokens [rows] int64.
# Work: one program owns a row and passes over it BLOCK tokens at a time: once if it is greedy, and otherwise
# twice more, plus a pass for each step of a bisection. Sums are in fp32, in an order that only V decides.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Draw

_BLOCK = 8192
_NUM_FIELDS = tl.constexpr(len(Draw._fields))
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _first_largest(logits_ptr, V, BLOCK: tl.constexpr):
    """The largest logit and its first token. NaN counts as infinity."""
    lane = tl.arange(0, BLOCK)
    best, starts = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, V, BLOCK):
        x = tl.load(logits_ptr + start + lane, start + lane < V, other=-_INFINITY)
        x = tl.where(x == x, x, _INFINITY)
        starts = tl.where(x > best, start, starts)
        best = tl.maximum(best, x)
    largest = tl.max(best, 0)
    return largest, tl.min(tl.where(best == largest, starts + lane, V), 0)


@triton.jit
def _mass_from(weights_ptr, least, V, BLOCK: tl.constexpr):
    """The sum of the weights of `least` or more."""
    lane = tl.arange(0, BLOCK)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        weights = tl.load(weights_ptr + start + lane, start + lane < V, other=0.0)
        mass += tl.where(weights >= least, weights, 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _least_to_reach(weights_ptr, low, goal, V, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The largest weight from which the count, or the mass, reaches `goal`. If there is none, `low`."""
    lane = tl.arange(0, BLOCK)
    high = tl.cast(1.0, tl.float32)
    while low < high:
        # Halfway in bits is about the geometric mean, which suits weights. It is above `low`.
        low_bits, high_bits = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
        pivot = ((low_bits + high_bits + 1) >> 1).to(tl.float32, bitcast=True)
        measure = tl.zeros((BLOCK,), tl.float32)
        least_above, most_below = tl.full((BLOCK,), 1.0, tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, V, BLOCK):
            weights = tl.load(weights_ptr + start + lane, start + lane < V, other=0.0)
            is_above = weights >= pivot
            measure += tl.where(is_above, weights if BY_MASS else 1.0, 0.0)
            least_above = tl.where(is_above, tl.minimum(least_above, weights), least_above)
            most_below = tl.where(is_above, most_below, tl.maximum(most_below, weights))
        # Moving to a weight that exists ends the search as soon as one is left.
        if tl.sum(measure, 0) >= goal:
            low = tl.min(least_above, 0)
        else:
            high = tl.max(most_below, 0)
    return low


@triton.jit
def _pick(weights_ptr, least, target, V, BLOCK: tl.constexpr):
    """The last kept token before which the kept mass is at most `target`. However sums round, it is a kept one."""
    lane = tl.arange(0, BLOCK)
    mass, chosen_start, mass_before_chosen = 0.0, 0, 0.0
    for start in range(0, V, BLOCK):
        weights = tl.load(weights_ptr + start + lane, start + lane < V, other=0.0)
        block_mass = tl.sum(tl.where(weights >= least, weights, 0.0), 0)
        is_chosen = (block_mass > 0) & (mass <= target)
        chosen_start = tl.where(is_chosen, start, chosen_start)
        mass_before_chosen = tl.where(is_chosen, mass, mass_before_chosen)
        mass += block_mass

    weights = tl.load(weights_ptr + chosen_start + lane, chosen_start + lane < V, other=0.0)
    kept = tl.where(weights >= least, weights, 0.0)
    is_reached = tl.cumsum(kept, 0) - kept <= target - mass_before_chosen
    first_kept = tl.min(tl.where(kept > 0, lane, BLOCK), 0)
    return chosen_start + tl.max(tl.where((kept > 0) & is_reached, lane, first_kept), 0)


@triton.jit
def _sample(logits_ptr, draws_ptr, weights_ptr, tokens_ptr, V, stride_logits, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride_logits
    best, token = _first_largest(logits_ptr, V, BLOCK)
    is_finite = tl.abs(best) < _INFINITY

    draws_ptr += row * _NUM_FIELDS
    weights_ptr += row * V
    temperature, top_k, top_p = tl.load(draws_ptr), tl.load(draws_ptr + 1), tl.load(draws_ptr + 2)
    min_p, uniform = tl.load(draws_ptr + 3), tl.load(draws_ptr + 4)
    if is_finite & (temperature > 0):
        lane = tl.arange(0, BLOCK)
        for start in range(0, V, BLOCK):
            logits = tl.load(logits_ptr + start + lane, start + lane < V, other=0.0)
            weights = tl.where(logits == best, 1.0, tl.exp((logits - best) / temperature))
            tl.store(weights_ptr + start + lane, tl.where(weights > 0, weights, 0.0), start + lane < V)
        tl.debug_barrier()  # a thread may read what another wrote

        least = 0.0
        if (top_k > 0) & (top_k < V):
            least = _least_to_reach(weights_ptr, least, top_k, V, False, BLOCK)
        if top_p < 1:
            goal = top_p * _mass_from(weights_ptr, least, V, BLOCK)
            least = _least_to_reach(weights_ptr, least, goal, V, True, BLOCK)
        least = tl.maximum(least, min_p)
        token = _pick(weights_ptr, least, uniform * _mass_from(weights_ptr, least, V, BLOCK), V, BLOCK)
    tl.store(tokens_ptr + row, tl.where(is_finite, token, -1))


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """[rows, vocab] fp32 with adjacent columns -> [rows] int64, as `Backend.sample` specifies."""
    num_rows, vocab_size = logits.shape
    tokens = torch.empty((num_rows,), dtype=torch.int64, device=logits.device)
    if num_rows == 0:
        return tokens
    # Not blocking, so that this launch is queued while the step still runs.
    settings = torch.tensor(draws, dtype=torch.float32).to(logits.device, non_blocking=True)
    weights = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
    block = min(_BLOCK, triton.next_power_of_2(vocab_size))
    _sample[(num_rows,)](
        logits, settings, weights, tokens, vocab_size, logits.stride(0),
        BLOCK=block, num_warps=min(16, max(1, block // 512)), enable_fp_fusion=True,
    )  # fmt: skip
    return tokens
