"""Paged causal attention."""

# Reference: reference/attention.py.
#
# Layout (fp16 or bf16; D is head_dim, padded in registers to a power of two)
#   q       [num_tokens, kv_heads * GROUP * D]   any row stride
#   k, v    [num_tokens, kv_heads * D]           any row stride
#   pages   [num_blocks, kv_heads, KV_BLOCK, D]  keys and values alike
#
# Work: one kernel copies k and v to their slots. A second then reads the cache alone, with an online
# softmax over fixed tiles of positions (FlashAttention-2, arXiv 2307.08691). For one KV head, a sequence's
# queries are its (token, head of the group) pairs, and a program owns BLOCK_Q of them, so that a page is
# read once for the whole group and a decoding token still fills several rows of the product.
#
# The grid cannot depend on the lengths, which are on the device. So sequence s gets the programs from
# seq_starts[s] * GROUP // BLOCK_Q + s on, which is enough for it with at most one to spare, and a program
# finds its sequence by bisection (as in arXiv 2511.11581).
#
# Positions that none of a program's queries can see are masked at the loads, block table included:
# a weight of zero would not cancel the NaN of an unwritten slot.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import KVCache
from nybble_kernels.batch import KV_BLOCK, Batch
from nybble_kernels.triton.numerics import dot, narrow

_NO_WINDOW = 2**30  # longer than any sequence, and still int32


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _store(
    k_ptr, v_ptr, keys_ptr, values_ptr, slots_ptr, stride_k, stride_v,
    D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d = tl.arange(0, BLOCK_D)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    cached = ((slot // PAGE * tl.num_programs(1) + head) * PAGE + slot % PAGE) * D + d
    tl.store(keys_ptr + cached, tl.load(k_ptr + token * stride_k + head * D + d, d < D), d < D)
    tl.store(values_ptr + cached, tl.load(v_ptr + token * stride_v + head * D + d, d < D), d < D)


@triton.jit
def _find_sequence(starts_ptr, num_seqs, program, GROUP: tl.constexpr, BLOCK_Q: tl.constexpr):
    """The last sequence whose first program is not after this one."""
    low, high = 0, num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts_ptr + middle) * GROUP // BLOCK_Q + middle <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(
    do_not_specialize=["num_seqs", "stride_table", "window"],
    do_not_specialize_on_alignment=["positions_ptr", "starts_ptr", "tables_ptr"],
)
def _attend(
    q_ptr, keys_ptr, values_ptr, out_ptr, positions_ptr, starts_ptr, tables_ptr,
    num_seqs, stride_q, stride_table, scale_log2, window,
    GROUP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    program, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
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
    column = (kv_head * GROUP + query % GROUP) * D + d
    q = tl.load(q_ptr + token * stride_q + column, d < D, other=0.0)

    origin = tl.load(positions_ptr + start)
    position = origin + query // GROUP
    oldest = tl.maximum(origin + first_query // GROUP - window + 1, 0)
    end = origin + (tl.minimum(first_query + BLOCK_Q, num_queries) - 1) // GROUP + 1
    tables_ptr += seq.to(tl.int64) * stride_table

    # Finite, so that a row whose window starts in a later tile never computes inf - inf.
    peak = tl.full((BLOCK_Q, 1), -1e30, tl.float32)
    total = tl.zeros((BLOCK_Q, 1), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for tile in range(oldest // BLOCK_KV, tl.cdiv(end, BLOCK_KV)):
        p = tile * BLOCK_KV + tl.arange(0, BLOCK_KV)
        live = (p >= oldest) & (p < end)
        block = tl.load(tables_ptr + p // PAGE, live, other=0).to(tl.int64)
        cached = ((block * kv_heads + kv_head) * PAGE + p % PAGE)[:, None] * D + d
        keys = tl.load(keys_ptr + cached, live[:, None] & (d < D), other=0.0)
        values = tl.load(values_ptr + cached, live[:, None] & (d < D), other=0.0)

        age = position - p[None, :]
        scores = tl.where((age >= 0) & (age < window), dot(q, tl.trans(keys), None) * scale_log2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = dot(narrow(weights, DTYPE), values, acc * decay)
        peak = new_peak

    out_ptr += token * (kv_heads * GROUP * D) + column
    tl.store(out_ptr, narrow(acc / total, DTYPE), (row < num_queries) & (d < D))


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, batch: Batch, *, scale: float, window: int | None
) -> Tensor:
    """As `Backend.attention`, for q, k and v in the cache's dtype and with adjacent columns."""
    num_tokens, num_seqs, kv_heads, head_dim = len(q), len(batch.block_tables), cache.keys.shape[1], cache.head_dim
    group = q.shape[1] // (kv_heads * head_dim)
    assert k.shape == v.shape == (num_tokens, kv_heads * head_dim) and q.shape[1] == group * k.shape[1]
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    if num_tokens == 0:
        return out
    block_d = max(16, triton.next_power_of_2(head_dim))  # no side of a tensor-core product is shorter
    page = {"D": head_dim, "BLOCK_D": block_d, "PAGE": KV_BLOCK}
    _store[num_tokens, kv_heads](
        k,
        v,
        cache.keys,
        cache.values,
        batch.slots,
        k.stride(0),
        v.stride(0),
        **page,
        num_warps=1,
        enable_fp_fusion=True,
    )

    block_q = 16 if num_tokens == num_seqs else 64  # a step that only decodes would leave a tall tile empty
    # Larger accumulators need shorter tiles of positions, and then more warps, to stay in registers.
    block_kv = 64 if block_q * block_d <= 4096 else 32
    num_warps = 4 if block_d <= 128 else 8
    _attend[num_tokens * group // block_q + num_seqs, kv_heads](
        q, cache.keys, cache.values, out, batch.positions, batch.seq_starts, batch.block_tables,
        num_seqs, q.stride(0), batch.block_tables.stride(0), scale * math.log2(math.e), window or _NO_WINDOW,
        GROUP=group, **page, BLOCK_Q=block_q, BLOCK_KV=block_kv,
        num_warps=num_warps, num_stages=2, enable_fp_fusion=True,
    )  # fmt: skip
    return out
