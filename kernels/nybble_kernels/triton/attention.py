"""Causal attention over a paged KV cache."""

# Reference: reference/attention.py.
#
# Layout: q [num_tokens, kv_heads * GROUP * D] fp16 or bf16, with any row stride; the cache as in pages.py.
#
# Work: cache_write.py has stored the step's keys and values, so this reads the cache alone, with an online
# softmax over tiles of positions (FlashAttention-2, arXiv 2307.08691). For one KV head, a sequence's
# queries are its (token, head of the group) pairs, and a program owns BLOCK_Q of them, so that a page is
# read once for the whole group and a decoding token still fills several rows of the product.
#
# The grid cannot depend on the lengths, which are on the device. So sequence s gets the programs from
# seq_starts[s] * GROUP // BLOCK_Q + s on, which is enough for it with at most one to spare, and a program
# finds its sequence by bisection (as in arXiv 2511.11581). In a step that only decodes, programs own parts of a
# context instead, as context_parts.py says.
#
# Scores are in units of log2, as is a soft cap on them. A sink only enlarges the softmax's denominator, so it is
# applied after the loop, or in the merge of the parts.
#
# Latent attention gives each head a second query, of R channels. The first then meets the values, and only the second
# the keys, which are R wide.
#
# A padding token has a negative position, sees nothing and gives zeros. A padding sequence has no tokens.
#
# Positions that none of a program's queries can see are masked at the loads, block table included:
# a weight of zero would not cancel the NaN of an unwritten slot.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.oplist import ops
from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.activate import activate
from nybble_kernels.triton.context_parts import count_parts, latent_partition, merge_parts, partition
from nybble_kernels.triton.numerics import LOG2_E, dot, narrow, rough_tanh
from nybble_kernels.triton.pages import PAGE, load_vectors, prefetch_pages

_NO_WINDOW = 2**30  # longer than any sequence, and still int32
_TARGET_PROGRAMS = 1024
_PREFETCH_PAGES = tl.constexpr(8)


class _Blocks(NamedTuple):
    """The queries and positions that a program takes at a time, with its launch options."""

    queries: int
    positions: int
    num_warps: int
    num_stages: int


@triton.jit
def _find_sequence(starts_ptr, num_seqs, program, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr):
    """The last sequence whose first program is not after this one."""
    low, high = 0, num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts_ptr + middle) * GROUP // BLOCK_Q + middle <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _softmax_over(
    q, q_rope, position, low, high, keys_ptr, values_ptr, tables_ptr, kv_head, kv_heads, scale_log2, cap_log2, window,
    D: tl.constexpr, R: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    """The attention of q over cached positions from low up to high, in fp32, and log2 of its denominator.

    Each query sees those of its window, up to its own position. Without `position` it sees them all.
    """
    BLOCK_Q: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    # Finite, so that a row whose window starts in a later tile never computes inf - inf.
    peak = tl.full((BLOCK_Q, 1), -1e30, tl.float32)
    total = tl.zeros((BLOCK_Q, 1), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    first = low if position is None else low // BLOCK_KV * BLOCK_KV
    for start in range(first, high, BLOCK_KV):
        p = start + tl.arange(0, BLOCK_KV)
        live = (p >= low) & (p < high)
        page = tl.load(tables_ptr + p.to(tl.uint32) // PAGE, live, other=0).to(tl.int64) * kv_heads + kv_head
        if q_rope is None:
            keys = load_vectors(keys_ptr, page, p & (PAGE - 1), live, q.dtype, D, BLOCK_D)
        else:
            keys = load_vectors(keys_ptr, page, p & (PAGE - 1), live, q.dtype, R, q_rope.shape[1])
        values = load_vectors(values_ptr, page, p & (PAGE - 1), live, q.dtype, D, BLOCK_D)

        if position is None:
            visible = live[None, :]
        else:
            age = (position - p[None, :]).to(tl.uint32)  # a negative one becomes huge
            visible = age < window.to(tl.uint32)
        if q_rope is None:
            scores = dot(q, tl.trans(keys), None) * scale_log2
        else:
            scores = dot(q, tl.trans(values), dot(q_rope, tl.trans(keys), None)) * scale_log2
        if cap_log2 is not None:
            scores = cap_log2 * rough_tanh(scores * (1 / cap_log2))
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = dot(narrow(weights, q.dtype), values, acc * decay)
        peak = new_peak

    total = tl.maximum(total, 0.5)  # only a row that saw nothing is below 1
    return acc / total, peak + tl.log2(total)


@triton.jit(
    do_not_specialize=["num_seqs", "stride_table", "window"],
    do_not_specialize_on_alignment=["positions_ptr", "starts_ptr", "tables_ptr"],
)
def _attend(
    q_ptr, rope_ptr, keys_ptr, values_ptr, sinks_ptr, out_ptr, positions_ptr, starts_ptr, tables_ptr,
    num_seqs, stride_q, stride_rope, stride_table, scale_log2, cap_log2, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    R: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    kv_head = tl.program_id(0) % KV_HEADS
    program = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # late queries take longest, so they go first
    seq = _find_sequence(starts_ptr, num_seqs, program, GROUP, BLOCK_Q)
    start = tl.load(starts_ptr + seq)
    num_queries = (tl.load(starts_ptr + seq + 1) - start) * GROUP
    first_query = (program - (start * GROUP // BLOCK_Q + seq)) * BLOCK_Q
    if first_query >= num_queries:
        return

    # Rows past the end repeat the last query, so every row sees some position. They are not stored.
    row = first_query + tl.arange(0, BLOCK_Q)[:, None]
    query = tl.minimum(row, num_queries - 1)
    token = (start + query // GROUP).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    head = kv_head * GROUP + query % GROUP
    q = tl.load(q_ptr + token * stride_q + head * D + d, d < D, other=0.0)
    q_rope = None
    if rope_ptr is not None:
        r = tl.arange(0, BLOCK_R)[None, :]
        q_rope = tl.load(rope_ptr + token * stride_rope + head * R + r, r < R, other=0.0)

    origin = tl.load(positions_ptr + start)
    oldest = tl.maximum(origin + first_query // GROUP - window + 1, 0)
    end = origin + (tl.minimum(first_query + BLOCK_Q, num_queries) - 1) // GROUP + 1
    out, mass = _softmax_over(
        q, q_rope, origin + query // GROUP, oldest, end, keys_ptr, values_ptr,
        tables_ptr + seq.to(tl.int64) * stride_table, kv_head, KV_HEADS, scale_log2, cap_log2, window, D, R, BLOCK_KV,
    )  # fmt: skip
    if sinks_ptr is not None:
        out *= 1 / (1 + tl.exp2(tl.load(sinks_ptr + head) * LOG2_E - mass))
    out_ptr += (token * KV_HEADS * GROUP + head) * D + d
    tl.store(out_ptr, narrow(out, q.dtype), (row < num_queries) & (d < D))


@triton.jit
def _bounds(oldest, length, part, num_parts):
    """The positions of one of a context's equal parts."""
    size, num_longer = length // num_parts, length % num_parts
    low = oldest + part * size + tl.minimum(part, num_longer)
    return low, low + size + tl.where(part < num_longer, 1, 0)


@triton.jit(
    do_not_specialize=["num_seqs", "stride_table", "window"],
    do_not_specialize_on_alignment=["positions_ptr", "tables_ptr"],
)
def _attend_parts(
    q_ptr, rope_ptr, keys_ptr, values_ptr, parts_ptr, masses_ptr, positions_ptr, tables_ptr,
    num_seqs, stride_q, stride_rope, stride_table, scale_log2, cap_log2, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    R: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
    POSITIONS: tl.constexpr, MAX_PARTS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) % num_seqs).to(tl.int64)
    kv_head, first_part = tl.program_id(1), tl.program_id(2)
    end = tl.load(positions_ptr + token) + 1
    length = tl.minimum(end, window)
    num_parts = count_parts(length, POSITIONS, MAX_PARTS)
    tables_ptr += token * stride_table
    if first_part < num_parts:
        low, high = _bounds(end - length, length, first_part, num_parts)
        early = tl.arange(0, THREADS)
        is_early = (early < _PREFETCH_PAGES) & ((low // PAGE + early) * PAGE < high)
        page = tl.load(tables_ptr + low // PAGE + early, is_early, other=0).to(tl.int64) * KV_HEADS + kv_head
        prefetch_pages(keys_ptr, page, is_early, D if rope_ptr is None else R)
        prefetch_pages(values_ptr, page, is_early, D)
    overlap.wait_for_inputs()

    member = tl.program_id(0) // num_seqs * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    head = kv_head * GROUP + member
    d = tl.arange(0, BLOCK_D)[None, :]
    live = (member < GROUP) & (d < D)
    q = tl.load(q_ptr + token * stride_q + head * D + d, live, other=0.0)
    q_rope = None
    if rope_ptr is not None:
        r = tl.arange(0, BLOCK_R)[None, :]
        q_rope = tl.load(rope_ptr + token * stride_rope + head * R + r, (member < GROUP) & (r < R), other=0.0)
    for part in range(first_part, num_parts, tl.num_programs(2)):
        low, high = _bounds(end - length, length, part, num_parts)
        out, mass = _softmax_over(
            q, q_rope, None, low, high, keys_ptr, values_ptr, tables_ptr, kv_head, KV_HEADS,
            scale_log2, cap_log2, window, D, R, BLOCK_KV,
        )  # fmt: skip
        result = (token * MAX_PARTS + part) * (KV_HEADS * GROUP) + head
        tl.store(parts_ptr + result * D + d, out, live)
        tl.store(masses_ptr + result, mass, member < GROUP)


def paged_attention(
    q: Tensor, op: ops.Attention, transform: InputTransform | None, *, q_rope: Tensor | None = None
) -> Tensor:
    """The result of `op`, or the transform of it, for queries q. With `q_rope` it is latent attention.

    The write to the cache must be the launch before this one, which reads the batch's indices before it waits.
    """
    cache, batch = op.cache, op.batch
    block_tables = batch.page_tables[op.group].block_tables
    num_tokens, num_seqs = len(q), len(block_tables)
    kv_heads, head_dim = cache.num_kv_heads, cache.head_dim
    heads = q.shape[1] // head_dim
    group = heads // kv_heads
    window = op.window or _NO_WINDOW
    only_decodes = 0 < num_tokens == num_seqs

    block_d = max(16, triton.next_power_of_2(head_dim))  # no side of a tensor-core product is shorter
    is_int8 = cache.keys.dtype == torch.int8
    blocks = _choose_blocks(block_d, only_decodes=only_decodes, is_int8=is_int8, is_latent=q_rope is not None)
    sinks = None if op.sinks is None else op.sinks.contiguous()
    cap_log2 = None if op.soft_cap is None else op.soft_cap * LOG2_E.value
    rope_dim, stride_rope = (0, 0) if q_rope is None else (q_rope.shape[1] // heads, q_rope.stride(0))
    numbers = num_seqs, q.stride(0), stride_rope, block_tables.stride(0), op.scale * LOG2_E.value, cap_log2, window
    constants = {"KV_HEADS": kv_heads, "GROUP": group, "D": head_dim, "BLOCK_D": block_d}
    constants |= {"R": rope_dim, "BLOCK_R": max(16, triton.next_power_of_2(rope_dim))}
    constants |= {"BLOCK_Q": blocks.queries, "BLOCK_KV": blocks.positions}
    constants |= {"num_warps": blocks.num_warps, "num_stages": blocks.num_stages}
    constants |= ptx.register_limit(255) | overlap.launch_options()

    if not only_decodes:
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        num_programs = (num_tokens * group // blocks.queries + num_seqs) * kv_heads
        if num_tokens > 0:
            _attend[(num_programs,)](
                q, q_rope, cache.keys, cache.values, sinks, out, batch.positions, batch.seq_starts, block_tables,
                *numbers, **constants,
            )  # fmt: skip
        return out if transform is None else activate(out, None, None, transform, q.dtype)

    max_length = block_tables.shape[1] * KV_BLOCK
    cuts = partition(kv_heads, max_length) if q_rope is None else latent_partition(heads, max_length)
    parts = torch.empty((num_tokens, cuts.max_parts, q.shape[1]), dtype=torch.float32, device=q.device)
    masses = torch.empty((num_tokens, cuts.max_parts, heads), dtype=torch.float32, device=q.device)
    programs = num_seqs * ceil_div(group, blocks.queries)
    sharers = min(cuts.max_parts, ceil_div(_TARGET_PROGRAMS, programs * kv_heads))
    _attend_parts[programs, kv_heads, sharers](
        q, q_rope, cache.keys, cache.values, parts, masses, batch.positions, block_tables, *numbers,
        POSITIONS=cuts.positions, MAX_PARTS=cuts.max_parts, THREADS=32 * blocks.num_warps, **constants,
    )  # fmt: skip
    return merge_parts(parts, masses, sinks, batch.positions, window, cuts, transform, q.dtype)


def _choose_blocks(block_d: int, *, only_decodes: bool, is_int8: bool, is_latent: bool) -> _Blocks:
    if block_d > 256 and is_latent:
        if is_int8:  # these tiles pass through registers, in fp32
            return _Blocks(16, 16, 8, 2)
        # One tile serves as keys and values, which leaves room for a longer one. Every warp reads all the queries from
        # shared memory for each tile, so warps are as few as can hold the result.
        return _Blocks(16, 32, 4, 2) if only_decodes else _Blocks(32, 32, 8, 2)
    if block_d > 256:  # the queries, a tile of keys and one of values must fit sm_89's 99 KiB of shared memory
        return _Blocks(16, 16 if is_int8 else 32, 8, 2) if only_decodes else _Blocks(32, 16, 8, 2)
    queries = 16 if only_decodes else 64  # in decoding a tall tile would stay empty
    # Larger accumulators need shorter tiles of positions, and then more warps, to stay in registers.
    positions = 64 if queries * block_d <= 4096 else 32
    if is_int8:  # these tiles pass through registers, in fp32
        positions //= 2
    return _Blocks(queries, positions, 4 if block_d <= 128 else 8, 2)
