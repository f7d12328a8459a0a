"""The gated delta rule over a prompt, a chunk of tokens at a time on tensor cores."""

# Reference: `_advance` in reference/recurrent.py, which derives the form (arXiv 2412.06464). For a chunk that starts
# from the state S, with unit queries and keys, and d(t, s) for the decay from token s to token t:
#
#   u = solve @ (v - d(t, start) k S)       solve  = (I + beta_t d(t, s) k_t . k_s for s < t)^-1 diag(beta)
#   y = d(t, start) q S + scores @ u        scores = d(t, s) q_t . k_s for s <= t
#   S = d(end, start) S + (d(end, s) k)^T u
#
# Work: only entries with at least MIN_CHUNKED_ROWS known rows come here, and only those rows.
#
#   _delta_solve  What does not depend on S, for all chunks at once. A program takes a value head of a chunk.
#   _delta_scan   A program takes BLOCK_V columns of a head's state through an entry's chunks, in registers.
#
# The grids cannot depend on the lengths, which are on the device. So both kernels count the work that the table holds,
# and their programs take turns at it. Between the two lie, for each head and row of the step:
#
#   solve   [HEADS, M, CHUNK] fp16
#   scores  [HEADS, M, CHUNK] in the activations' type
#   gains   [HEADS, M, 4] fp32   d(t, start) / |k|, d(t, start) / (|q| sqrt(K)), d(end, t) / |k|, d(end, start)
#
# The state is summed in fp32, but enters a product rounded to the activations' type, as the other operands do.
# `solve` is the exception. In a run of equal keys its rounding errors add up over a chunk, which bf16 cannot afford.
# So it is fp16, which its range allows, and is multiplied in TF32, which has that precision and bf16's range.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.delta_state import advance, inverse_length, load_draft, load_state, locate, log_decay
from nybble_kernels.triton.numerics import dot, narrow
from nybble_kernels.triton.state_table import TABLE_POINTERS, read_rows, read_slots, table_arguments

MIN_CHUNKED_ROWS = 16  # fewer would leave a chunk nearly empty

_MIN_ROWS = tl.constexpr(MIN_CHUNKED_ROWS)
_LEVELS = tl.constexpr(5)  # chunks of 64 tokens would spill registers on sm_80 and sm_89
_CHUNK = tl.constexpr(1 << _LEVELS.value)
_WHOLE_ENTRY = tl.constexpr(2**30)  # more rows than any has
_TABLE_BLOCK = tl.constexpr(128)
# Decays between tokens are differences of running sums, in which a huge term would swallow the small ones after it.
# A decay of e^-30 already forgets everything.
_MIN_LOG_DECAY = tl.constexpr(-30.0)
_BLOCK_V = 32
_SCAN_PROGRAMS = 512  # four for each of an H100's SMs


@triton.jit
def _find_piece(table, num_entries, index, ROWS: tl.constexpr):
    """Cuts the long entries into pieces of ROWS rows. Gives a piece's entry, its first row there, and their number."""
    entry, num_before, num_pieces = 0, 0, 0
    for first in range(0, num_entries, _TABLE_BLOCK):
        entries = first + tl.arange(0, _TABLE_BLOCK)
        _, num_known, _ = read_rows(table, tl.minimum(entries, num_entries - 1))
        counts = tl.where((entries < num_entries) & (num_known >= _MIN_ROWS), tl.cdiv(num_known, ROWS), 0)
        is_before = num_pieces + tl.cumsum(counts, 0) <= index
        entry += tl.sum(is_before.to(tl.int32))
        num_before += tl.sum(tl.where(is_before, counts, 0))
        num_pieces += tl.sum(counts)
    return entry, (index - num_before) * ROWS, num_pieces


@triton.jit
def _invert(system, t, s):
    """(I + system)^-1 for a strictly lower triangular matrix, whose rows are t and columns s.

    Each level joins pairs of inverted blocks on the diagonal. Unlike a series in the powers of `system`, which grow
    when keys repeat, this keeps every operand small enough for fp16.
    """
    inverse = tl.where(t == s, 1.0, tl.where(t ^ s == 1, -system, 0.0))
    system = system.to(tl.float16)
    for level in range(1, _LEVELS):
        blocks = inverse.to(tl.float16)
        corners = tl.where((t ^ s) >> level == 1, system, tl.zeros_like(system))
        inverse -= dot(dot(blocks, corners, None).to(tl.float16), blocks, None)
    return inverse


@triton.jit(
    do_not_specialize=["M", "num_entries", "stride_a", "stride_b"],
    do_not_specialize_on_alignment=[*TABLE_POINTERS, "a_ptr", "b_ptr"],
)
def _delta_solve(
    q_ptr, k_ptr, a_ptr, b_ptr, rates_ptr, dt_bias_ptr, solve_ptr, scores_ptr, gains_ptr,
    starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr,
    M, num_entries, stride_q, stride_k, stride_a, stride_b,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = k_ptr.dtype.element_ty
    head = tl.program_id(0)
    table = starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr
    _, _, num_chunks = _find_piece(table, num_entries, 0, _CHUNK)
    overlap.wait_for_inputs()

    place = tl.arange(0, _CHUNK)
    t, s = place[:, None], place[None, :]
    i = tl.arange(0, BLOCK_K)[None, :]
    for index in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), num_stages=1, disable_licm=True):
        entry, first_row, _total = _find_piece(table, num_entries, index, _CHUNK)
        start, num_known, _drafts = read_rows(table, entry)
        token, live = start + first_row + place, first_row + place < num_known
        channel, is_loaded = head // GROUP * K + i, live[:, None] & (i < K)
        q = tl.load(q_ptr + token[:, None] * stride_q + channel, is_loaded, other=0.0)
        k = tl.load(k_ptr + token[:, None] * stride_k + channel, is_loaded, other=0.0)
        a = tl.load(a_ptr + token * stride_a + head, live, other=0.0)
        beta = tl.sigmoid(tl.load(b_ptr + token * stride_b + head, live, other=0.0))

        logs = tl.where(live, log_decay(a, tl.load(rates_ptr + head), tl.load(dt_bias_ptr + head)), 0.0)
        logs = tl.where(logs < _MIN_LOG_DECAY, _MIN_LOG_DECAY, logs)
        since_start, whole = tl.cumsum(logs, 0), tl.sum(logs)
        q_gain, k_gain = inverse_length(q, 1) * K**-0.5, inverse_length(k, 1)
        row = head.to(tl.int64) * M + token
        tl.store(gains_ptr + 4 * row, tl.exp(since_start) * k_gain, live)
        tl.store(gains_ptr + 4 * row + 1, tl.exp(since_start) * q_gain, live)
        tl.store(gains_ptr + 4 * row + 2, tl.exp(whole - since_start) * k_gain, live)
        tl.store(gains_ptr + 4 * row + 3, tl.exp(whole), live)

        # Rows past the entry's end have keys of zero, and so change nothing.
        between = tl.exp(tl.where(s <= t, since_start[:, None] - since_start[None, :], float("-inf"))) * k_gain[None, :]
        scores = dot(q, tl.trans(k), None) * between * q_gain[:, None]
        offsets = row[:, None] * _CHUNK + s
        tl.store(scores_ptr + offsets, narrow(scores, DTYPE), live[:, None])
        system = tl.where(s < t, dot(k, tl.trans(k), None) * between * (beta * k_gain)[:, None], 0.0)
        tl.store(solve_ptr + offsets, (_invert(system, t, s) * beta[None, :]).to(tl.float16), live[:, None])


@triton.jit
def _scan_chunk(state, q, k, v, solve_ptr, scores_ptr, gains_ptr, row, live):
    """A chunk's outputs, and the state after it. `row` is its first in the three buffers, and `live` is a column."""
    DTYPE: tl.constexpr = k.dtype
    t, s = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    solve = tl.load(solve_ptr + row * _CHUNK + (t * _CHUNK + s), live, other=0.0)
    scores = tl.load(scores_ptr + row * _CHUNK + (t * _CHUNK + s), live, other=0.0)
    gains_ptr += 4 * row
    k_gain = tl.load(gains_ptr + 4 * t, live, other=0.0)
    q_gain = tl.load(gains_ptr + 4 * t + 1, live, other=0.0)
    end_gain = tl.load(gains_ptr + 4 * t + 2, live, other=0.0)

    rounded = narrow(state, DTYPE)
    targets = v.to(tl.float32) - dot(k, rounded, None) * k_gain
    corrections = narrow(tl.dot(solve.to(tl.float32), targets, input_precision="tf32"), DTYPE)
    y = dot(scores, corrections, dot(q, rounded, None) * q_gain)
    decayed_keys = narrow(k.to(tl.float32) * end_gain, DTYPE)
    return narrow(y, DTYPE), dot(tl.trans(decayed_keys), corrections, state * tl.load(gains_ptr + 3))


@triton.jit(do_not_specialize=["M", "num_entries"], do_not_specialize_on_alignment=TABLE_POINTERS)
def _delta_scan(
    q_ptr, k_ptr, v_ptr, rates_ptr, dt_bias_ptr, solve_ptr, scores_ptr, gains_ptr, cache_ptr, y_ptr,
    starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr,
    M, num_entries, stride_q, stride_k, stride_v,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MAX_DRAFTS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    table = starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr
    _, _, num_long = _find_piece(table, num_entries, 0, _WHOLE_ENTRY)
    overlap.wait_for_inputs()

    t = tl.arange(0, _CHUNK)[:, None]
    i, channel = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_K)[None, :]
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    q_ptr += head // GROUP * K
    k_ptr += head // GROUP * K
    for index in tl.range(tl.program_id(2), num_long, tl.num_programs(2), num_stages=1, disable_licm=True):
        entry, _row, _total = _find_piece(table, num_entries, index, _WHOLE_ENTRY)
        start, num_known, _drafts = read_rows(table, entry)
        source, num_accepted, slot = read_slots(table, entry)
        source_ptr, saved_ptr = locate(cache_ptr, source, head, HEADS, K, V, MAX_DRAFTS)
        state = load_state(source_ptr, source, i, j, K, V)
        for draft in tl.range(num_accepted, num_stages=1):
            old_k, old_v, a, b = load_draft(saved_ptr, draft, i, j, K, V)
            state = advance(state, old_k, old_v, a, b, tl.load(rates_ptr + head), tl.load(dt_bias_ptr + head))

        for first_row in tl.range(0, num_known, _CHUNK, num_stages=2):
            token, live = start + first_row + t, first_row + t < num_known
            q = tl.load(q_ptr + token * stride_q + channel, live & (channel < K), other=0.0)
            k = tl.load(k_ptr + token * stride_k + channel, live & (channel < K), other=0.0)
            v = tl.load(v_ptr + token * stride_v + head * V + j, live & (j < V), other=0.0)
            row = head.to(tl.int64) * M + start + first_row
            y, state = _scan_chunk(state, q, k, v, solve_ptr, scores_ptr, gains_ptr, row, live)
            tl.store(y_ptr + (token * HEADS + head) * V + j, y, live & (j < V))

        tl.debug_barrier()  # every thread has read the source
        slot_ptr, _saved = locate(cache_ptr, slot, head, HEADS, K, V, MAX_DRAFTS)
        tl.store(slot_ptr + i * V + j, state, (i < K) & (j < V))


def compute_long_entries(op: ops.DeltaRule, y: Tensor, shape: dict[str, int]) -> None:
    """Write the outputs of the long entries' known rows to y, and the states after them to their slots.

    `shape` has the constants HEADS, GROUP, K and BLOCK_K.
    """
    M, num_heads, num_entries = len(y), len(op.decay_rates), op.batch.size.num_seqs
    value_dim = y.shape[1] // num_heads
    solve = torch.empty((num_heads, M, _CHUNK.value), dtype=torch.float16, device=y.device)
    scores = torch.empty((num_heads, M, _CHUNK.value), dtype=y.dtype, device=y.device)
    gains = torch.empty((num_heads, M, 4), dtype=torch.float32, device=y.device)
    table, options = table_arguments(op.batch), overlap.launch_options() | ptx.register_limit(255)
    _delta_solve[num_heads, ceil_div(M, _CHUNK.value) + 1](
        op.q, op.k, op.a, op.b, op.decay_rates, op.dt_bias, solve, scores, gains, *table,
        M, num_entries, op.q.stride(0), op.k.stride(0), op.a.stride(0), op.b.stride(0), **shape, **options,
    )  # fmt: skip

    num_blocks = ceil_div(value_dim, _BLOCK_V)
    side_by_side = min(num_entries, M // MIN_CHUNKED_ROWS, ceil_div(_SCAN_PROGRAMS, num_blocks * num_heads))
    _delta_scan[num_blocks, num_heads, side_by_side](
        op.q, op.k, op.v, op.decay_rates, op.dt_bias, solve, scores, gains, op.cache.slots, y, *table,
        M, num_entries, op.q.stride(0), op.k.stride(0), op.v.stride(0),
        **shape, V=value_dim, MAX_DRAFTS=op.cache.max_drafts, BLOCK_V=_BLOCK_V, **options,
    )  # fmt: skip
