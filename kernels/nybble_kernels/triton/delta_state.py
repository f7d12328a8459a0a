"""What the delta rule's kernels share: the layout of a slot, and one token's update of the state."""

# A slot, in fp32, for HEADS value heads with keys of K channels and values of V:
#
#   [HEADS, K, V] states  |  [HEADS, MAX_DRAFTS, k | v | a | b] the drafts' inputs, as the op was given them
#
# Inputs are saved raw, so that an accepted draft passes through the same instructions as a new token.
# In registers, i counts a key's channels down the rows of a state, and j a value's along its columns.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from nybble_kernels.backend import UNIT_LENGTH_EPS

_EPS = tl.constexpr(UNIT_LENGTH_EPS)


@triton.jit
def locate(cache_ptr, slot, head, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MAX_DRAFTS: tl.constexpr):
    """Where a head's state starts in a slot, and where its first saved draft does."""
    DRAFTS_SIZE: tl.constexpr = MAX_DRAFTS * (K + V + 2)
    slot_ptr = cache_ptr + slot * (HEADS * (K * V + DRAFTS_SIZE))
    return slot_ptr + head * (K * V), slot_ptr + HEADS * K * V + head * DRAFTS_SIZE


@triton.jit
def load_state(state_ptr, slot, i, j, K: tl.constexpr, V: tl.constexpr):
    """Columns j of a state, or zeros if its slot is negative."""
    return tl.load(state_ptr + i * V + j, (i < tl.where(slot >= 0, K, 0)) & (j < V), other=0.0)


@triton.jit
def load_draft(saved_ptr, draft, i, j, K: tl.constexpr, V: tl.constexpr):
    """The k, v, a and b of a saved draft."""
    saved_ptr += draft * (K + V + 2)
    k = tl.load(saved_ptr + i, i < K, other=0.0)
    v = tl.load(saved_ptr + K + j, j < V, other=0.0)
    return k, v, tl.load(saved_ptr + K + V), tl.load(saved_ptr + K + V + 1)


@triton.jit
def store_draft(saved_ptr, draft, k, v, a, b, i, j, K: tl.constexpr, V: tl.constexpr):
    """Saves what `load_draft` returns."""
    saved_ptr += draft * (K + V + 2)
    tl.store(saved_ptr + i, k, i < K)
    tl.store(saved_ptr + K + j, v, j < V)
    tl.store(saved_ptr + K + V, a)
    tl.store(saved_ptr + K + V + 1, b)


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    """What scales the queries or keys that lie along an axis of x to unit length. That axis is dropped."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, AXIS) + _EPS)


@triton.jit
def log_decay(a, rate, dt_bias):
    """-rate * softplus(a + dt_bias). A long memory has a tiny one, for which log(1 + small) would be too rough."""
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3)))
    return -rate * (tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small)))


@triton.jit
def advance(state, k, v, a, b, rate, dt_bias):
    """Some columns of a state after one more token, whose k is a column and v a row. All are fp32."""
    k *= inverse_length(k, 0)[None, :]
    state *= tl.exp(log_decay(a, rate, dt_bias))
    correction = tl.sigmoid(b) * (v - tl.sum(state * k, 0, keep_dims=True))
    return state + k * correction
