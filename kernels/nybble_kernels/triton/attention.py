"""Paged causal attention."""

# Reference: reference/attention.py.
#
# Layout (fp16 or bf16; D is head_dim, padded in registers to a power of two)
#   q       [num_tokens, kv_heads * GROUP * D]   any row stride
#   k, v    [num_tokens, kv_heads * D]           any row stride
#   pages   [num_blocks, kv_heads, KV_BLOCK, D]  keys and values alike; in int8 each page ends in KV_BLOCK fp32 scales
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
# A step that only decodes has too few queries to fill a device. There the context is cut every `part_size`
# positions, several programs share a sequence's parts, and a third kernel merges them in order. The cuts depend
# on the block tables' width alone, so a token's sums are the same in any such batch.
#
#   parts   [num_tokens, heads, max_parts, D] fp32   each part's attention
#   masses  [num_tokens, heads, max_parts]    fp32   log2 of its softmax denominator
#
# A padding token has slot -1 and a negative position. It stores nothing, sees nothing and gives zeros.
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
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import ptx
from nybble_kernels.triton.numerics import dot, narrow

_NO_WINDOW = 2**30  # longer than any sequence, and still int32
_PART_STEP = 256  # positions; a part is a multiple of this, and so of every tile
_MAX_PARTS = 64  # of a sequence, which bounds the scratch memory
_TARGET_PROGRAMS = 1024


@triton.jit
def _locate(pages_ptr, page, offset, D: tl.constexpr, PAGE: tl.constexpr):
    """Where a position's vector starts, and where its scale lies if the pages are int8."""
    page_ptr = pages_ptr + page * (PAGE * (D + 4 if pages_ptr.dtype.element_ty.is_int8() else D))
    return page_ptr + offset * D, (page_ptr + PAGE * D).to(tl.pointer_type(tl.float32)) + offset


@triton.jit
def _store_vector(x_ptr, pages_ptr, page, offset, D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr):
    """Writes one head's key or value to its slot, rounded if the pages are int8."""
    d = tl.arange(0, BLOCK_D)
    x = tl.load(x_ptr + d, d < D, other=0.0)
    vector_ptr, scale_ptr = _locate(pages_ptr, page, offset, D, PAGE)
    if pages_ptr.dtype.element_ty.is_int8():
        x = x.to(tl.float32)
        # Compared as integers, among which NaN is the largest and so reaches the output.
        largest = tl.max(tl.maximum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x0DA24260), 0)  # at least 1e-30
        largest = largest.to(tl.float32, bitcast=True)
        tl.store(scale_ptr, tl.div_rn(largest, 127.0))
        # Adding 1.5 * 2^23 rounds a float to an integer, which then stands in the low bits of the sum.
        x = (x * tl.div_rn(127.0, largest) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(vector_ptr + d, x, d < D)


@triton.jit
def _load_vectors(
    pages_ptr, page, offset, live, DTYPE: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr
):  # fmt: skip
    """A tile of cached keys or values, [len(page), BLOCK_D] DTYPE, with zeros where not `live`."""
    d = tl.arange(0, BLOCK_D)[None, :]
    vector_ptr, scale_ptr = _locate(pages_ptr, page, offset, D, PAGE)
    x = tl.load(vector_ptr[:, None] + d, live[:, None] & (d < D), other=0.0)
    if pages_ptr.dtype.element_ty.is_int8():
        x = narrow(x.to(tl.float32) * tl.load(scale_ptr, live, other=0.0)[:, None], DTYPE)
    return x


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _store(
    k_ptr, v_ptr, keys_ptr, values_ptr, slots_ptr, stride_k, stride_v,
    D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if slot < 0:
        return
    page = slot // PAGE * tl.num_programs(1) + head
    _store_vector(k_ptr + token * stride_k + head * D, keys_ptr, page, slot % PAGE, D, BLOCK_D, PAGE)
    _store_vector(v_ptr + token * stride_v + head * D, values_ptr, page, slot % PAGE, D, BLOCK_D, PAGE)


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
    q, position, low, high, keys_ptr, values_ptr, tables_ptr, scale_log2, window,
    D: tl.constexpr, PAGE: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    """The attention of q over cached positions from low up to high, in fp32, and log2 of its denominator."""
    BLOCK_Q: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    # Finite, so that a row whose window starts in a later tile never computes inf - inf.
    peak = tl.full((BLOCK_Q, 1), -1e30, tl.float32)
    total = tl.zeros((BLOCK_Q, 1), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for tile in range(low // BLOCK_KV, tl.cdiv(high, BLOCK_KV)):
        p = tile * BLOCK_KV + tl.arange(0, BLOCK_KV)
        live = (p >= low) & (p < high)
        block = tl.load(tables_ptr + p // PAGE, live, other=0).to(tl.int64)
        keys = _load_vectors(keys_ptr, block * kv_heads + kv_head, p % PAGE, live, q.dtype, D, BLOCK_D, PAGE)
        values = _load_vectors(values_ptr, block * kv_heads + kv_head, p % PAGE, live, q.dtype, D, BLOCK_D, PAGE)

        age = position - p[None, :]
        visible = (age >= 0) & (age < window)
        scores = tl.where(visible, dot(q, tl.trans(keys), None) * scale_log2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = dot(narrow(weights, q.dtype), values, acc * decay)
        peak = new_peak

    total = tl.maximum(total, 0.5)  # only a row that saw nothing is below 1
    return acc / total, peak + tl.log2(total)


@triton.jit(
    do_not_specialize=["num_seqs", "stride_table", "window", "part_size", "max_parts"],
    do_not_specialize_on_alignment=["positions_ptr", "starts_ptr", "tables_ptr"],
)
def _attend(
    q_ptr, keys_ptr, values_ptr, out_ptr, masses_ptr, positions_ptr, starts_ptr, tables_ptr,
    num_seqs, stride_q, stride_table, scale_log2, window, part_size, max_parts,
    GROUP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    program, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if masses_ptr is None:
        seq = _find_sequence(starts_ptr, num_seqs, program, GROUP, BLOCK_Q)
        start = tl.load(starts_ptr + seq)
        num_queries = (tl.load(starts_ptr + seq + 1) - start) * GROUP
        first_query = (program - (start * GROUP // BLOCK_Q + seq)) * BLOCK_Q
        if first_query >= num_queries:
            return
    else:  # one token each, so nothing need be searched
        seq = program % num_seqs
        start, num_queries = seq, GROUP
        first_query = program // num_seqs * BLOCK_Q

    # Rows past the end repeat the last query, so every row sees some position. They are not stored.
    row = first_query + tl.arange(0, BLOCK_Q)[:, None]
    query = tl.minimum(row, num_queries - 1)
    token = (start + query // GROUP).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    head = kv_head * GROUP + query % GROUP
    q = tl.load(q_ptr + token * stride_q + head * D + d, d < D, other=0.0)

    origin = tl.load(positions_ptr + start)
    position = origin + query // GROUP
    oldest = tl.maximum(origin + first_query // GROUP - window + 1, 0)
    end = origin + (tl.minimum(first_query + BLOCK_Q, num_queries) - 1) // GROUP + 1
    tables_ptr += seq.to(tl.int64) * stride_table
    result = token * kv_heads * GROUP + head  # the index of each query's (token, head)
    stored = row < num_queries

    if masses_ptr is None:
        out, _ = _softmax_over(
            q, position, oldest, end, keys_ptr, values_ptr, tables_ptr, scale_log2, window, D, PAGE, BLOCK_KV
        )
        tl.store(out_ptr + result * D + d, narrow(out, DTYPE), stored & (d < D))
    else:
        for part in range(oldest // part_size + tl.program_id(2), tl.cdiv(end, part_size), tl.num_programs(2)):
            low, high = tl.maximum(oldest, part * part_size), tl.minimum(end, (part + 1) * part_size)
            out, mass = _softmax_over(
                q, position, low, high, keys_ptr, values_ptr, tables_ptr, scale_log2, window, D, PAGE, BLOCK_KV
            )
            tl.store(out_ptr + (result * max_parts + part) * D + d, out, stored & (d < D))
            tl.store(masses_ptr + result * max_parts + part, mass, stored)


@triton.jit(do_not_specialize=["window", "part_size", "max_parts"], do_not_specialize_on_alignment=["positions_ptr"])
def _merge(
    parts_ptr, masses_ptr, out_ptr, positions_ptr, window, part_size, max_parts, D: tl.constexpr, BLOCK_D: tl.constexpr
):  # fmt: skip
    result = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    end = tl.load(positions_ptr + tl.program_id(0)) + 1
    d = tl.arange(0, BLOCK_D)
    peak, total, acc = -1e30, 0.0, tl.zeros((BLOCK_D,), tl.float32)
    for part in tl.range(tl.maximum(end - window, 0) // part_size, tl.cdiv(end, part_size), loop_unroll_factor=4):
        mass = tl.load(masses_ptr + result * max_parts + part)
        new_peak = tl.maximum(peak, mass)
        weight, decay = tl.exp2(mass - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + weight
        acc = acc * decay + weight * tl.load(parts_ptr + (result * max_parts + part) * D + d, d < D, other=0.0)
        peak = new_peak
    tl.store(out_ptr + result * D + d, narrow(acc / tl.maximum(total, 0.5), out_ptr.dtype.element_ty), d < D)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, batch: Batch, *, group: int, scale: float, window: int | None
) -> Tensor:
    """As `Backend.attention`, for q, k and v of one 16-bit type, with adjacent columns."""
    slots, block_tables = batch.page_tables[group].slots, batch.page_tables[group].block_tables
    num_tokens, num_seqs = len(q), len(block_tables)
    kv_heads, head_dim = cache.keys.shape[1], cache.head_dim
    heads = q.shape[1] // head_dim
    heads_per_kv = heads // kv_heads
    window = window or _NO_WINDOW
    assert k.shape == v.shape == (num_tokens, kv_heads * head_dim) and q.shape[1] == heads_per_kv * k.shape[1]
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    if num_tokens == 0:
        return out
    block_d = max(16, triton.next_power_of_2(head_dim))  # no side of a tensor-core product is shorter
    _store[num_tokens, kv_heads](
        k, v, cache.keys, cache.values, slots, k.stride(0), v.stride(0),
        D=head_dim, BLOCK_D=block_d, PAGE=KV_BLOCK, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip

    max_length = block_tables.shape[1] * KV_BLOCK
    part_size = ceil_div(max_length, _MAX_PARTS * _PART_STEP) * _PART_STEP
    max_parts = ceil_div(max_length, part_size)
    if num_tokens == num_seqs:
        block_q = 16  # a tall tile would stay empty
        programs = num_seqs * ceil_div(heads_per_kv, block_q)
        grid = programs, kv_heads, min(max_parts, ceil_div(_TARGET_PROGRAMS, programs * kv_heads))
        parts = torch.empty((num_tokens, heads, max_parts, head_dim), dtype=torch.float32, device=q.device)
        masses = torch.empty((num_tokens, heads, max_parts), dtype=torch.float32, device=q.device)
    else:
        block_q = 64
        parts, masses = out, None  # the context is one part, which is the result
        grid = num_tokens * heads_per_kv // block_q + num_seqs, kv_heads, 1
    # Larger accumulators need shorter tiles of positions, and then more warps, to stay in registers.
    block_kv = 64 if block_q * block_d <= 4096 else 32
    if cache.keys.dtype == torch.int8:  # these tiles pass through registers, in fp32
        block_kv //= 2
    registers = ptx.register_limit(255)
    _attend[grid](
        q, cache.keys, cache.values, parts, masses, batch.positions, batch.seq_starts, block_tables,
        num_seqs, q.stride(0), block_tables.stride(0), scale * math.log2(math.e), window, part_size, max_parts,
        GROUP=heads_per_kv, D=head_dim, BLOCK_D=block_d, PAGE=KV_BLOCK, BLOCK_Q=block_q, BLOCK_KV=block_kv,
        num_warps=4 if block_d <= 128 else 8, num_stages=2, enable_fp_fusion=True, **registers,
    )  # fmt: skip
    if masses is not None:
        _merge[num_tokens, heads](
            parts, masses, out, batch.positions, window, part_size, max_parts,
            D=head_dim, BLOCK_D=block_d, num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip
    return out
