"""The gated delta rule, a token at a time."""

# Reference: reference/recurrent.py.
#
# Layout: q and k [M, HEADS / GROUP * K], v [M, HEADS * V], a and b [M, HEADS] fp32, each with any row stride;
# y [M, HEADS * V]; slots as in delta_state.py.
#
# Work: one program owns a value head of an entry. Decoding is bound by the state, so it is read once, stays in
# registers for the accepted drafts, the new token and the new drafts, and is written once. Those all take one loop, in
# fp32, so a token's bits do not depend on whether it was a draft. A head is not shared out among programs, because
# one would save its new drafts over the keys that another has yet to read.
#
# In a step with a prompt, delta_chunks.py first computes the known rows of long entries. That leaves their drafts.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.delta_chunks import MIN_CHUNKED_ROWS, compute_long_entries
from nybble_kernels.triton.delta_state import advance, inverse_length, load_draft, load_state, locate, store_draft
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.state_table import TABLE_POINTERS, only_decodes, read_rows, read_slots, table_arguments

_MAX_TILE = 128 * 128  # of a state in registers. A larger one is taken some columns at a time.
_TILE_PER_WARP = 2048
_NEVER = 2**30  # more rows than any entry has


@triton.jit
def _load_token(pointers, strides, token, i, j, K: tl.constexpr, V: tl.constexpr):
    """A head's k, v, a and b at a row of the step, in fp32."""
    k = tl.load(pointers[0] + token * strides[0] + i, i < K, other=0.0).to(tl.float32)
    v = tl.load(pointers[1] + token * strides[1] + j, j < V, other=0.0).to(tl.float32)
    a = tl.load(pointers[2] + token * strides[2])
    b = tl.load(pointers[3] + token * strides[3])
    return k, v, a, b


@triton.jit(
    do_not_specialize=["stride_a", "stride_b", "min_chunked_rows"],
    do_not_specialize_on_alignment=[*TABLE_POINTERS, "a_ptr", "b_ptr"],
)
def _delta_tokens(
    q_ptr, k_ptr, v_ptr, a_ptr, b_ptr, rates_ptr, dt_bias_ptr, cache_ptr, y_ptr,
    starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr,
    stride_q, stride_k, stride_v, stride_a, stride_b, min_chunked_rows,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MAX_DRAFTS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, ALL_V: tl.constexpr,
):  # fmt: skip
    head, entry = tl.program_id(0), tl.program_id(1)
    table = starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr
    start, num_known, num_drafts = read_rows(table, entry)
    source, num_accepted, slot = read_slots(table, entry)
    is_chunked = num_known >= min_chunked_rows
    source = tl.where(is_chunked, slot, source)
    first_row = tl.where(is_chunked, num_known, -num_accepted)  # the accepted drafts come before row 0
    num_rows = num_known + num_drafts
    source_ptr, accepted_inputs_ptr = locate(cache_ptr, source, head, HEADS, K, V, MAX_DRAFTS)
    slot_ptr, draft_inputs_ptr = locate(cache_ptr, slot, head, HEADS, K, V, MAX_DRAFTS)
    overlap.prefetch_vector(source_ptr, tl.where((source >= 0) & (first_row < num_rows), K * V, 0))
    overlap.wait_for_inputs()
    if first_row >= num_rows:
        return

    q_ptr += head // GROUP * K
    pointers = k_ptr + head // GROUP * K, v_ptr + head * V, a_ptr + head, b_ptr + head
    strides = stride_k, stride_v, stride_a, stride_b
    rate, dt_bias = tl.load(rates_ptr + head), tl.load(dt_bias_ptr + head)
    i = tl.arange(0, BLOCK_K)[:, None]
    for first_column in range(0, V, BLOCK_V):
        j = first_column + tl.arange(0, BLOCK_V)[None, :]
        state = load_state(source_ptr, source, i, j, K, V)
        for row in range(first_row, num_rows):
            token = start + row
            if row >= 0:
                k, v, a, b = _load_token(pointers, strides, token, i, j, K, V)
            else:
                k, v, a, b = load_draft(accepted_inputs_ptr, row + num_accepted, i, j, K, V)
            state = advance(state, k, v, a, b, rate, dt_bias)
            if row >= 0:
                q = tl.load(q_ptr + token * stride_q + i, i < K, other=0.0).to(tl.float32)
                y = tl.sum(state * q, 0, keep_dims=True) * (inverse_length(q, 0)[None, :] * K**-0.5)
                tl.store(y_ptr + (token * HEADS + head) * V + j, narrow(y, y_ptr.dtype.element_ty), j < V)
            if row == num_known - 1:
                tl.debug_barrier()  # every thread has read the source
                tl.store(slot_ptr + i * V + j, state, (i < K) & (j < V))

    tl.debug_barrier()  # and the accepted drafts
    channel, column = tl.arange(0, BLOCK_K), tl.arange(0, ALL_V)
    for draft in range(num_drafts):
        inputs = _load_token(pointers, strides, start + num_known + draft, channel, column, K, V)
        store_draft(draft_inputs_ptr, draft, inputs[0], inputs[1], inputs[2], inputs[3], channel, column, K, V)


def delta_rule(op: ops.DeltaRule) -> Tensor:
    """The result of an op whose arguments are real, with adjacent columns."""
    y = torch.empty(op.v.shape, dtype=op.v.dtype, device=op.v.device)
    if len(y) == 0:
        return y
    num_heads, key_dim = len(op.decay_rates), op.key_dim
    value_dim = op.v.shape[1] // num_heads
    block_k = max(16, triton.next_power_of_2(key_dim))  # no side of a tensor-core product is shorter
    shape = {"HEADS": num_heads, "GROUP": num_heads * key_dim // op.k.shape[1], "K": key_dim, "BLOCK_K": block_k}
    has_chunks = len(y) >= MIN_CHUNKED_ROWS and not only_decodes(op.batch)
    if has_chunks:
        compute_long_entries(op, y, shape)

    all_v = triton.next_power_of_2(value_dim)
    block_v = min(all_v, _MAX_TILE // block_k)
    # So that an SM holds two programs, and one loads while the other computes. Triton 3.6 would spill.
    registers = ptx.register_limit(255 if ptx.IS_OLD_TRITON else 128)
    inputs = op.q, op.k, op.v, op.a, op.b
    _delta_tokens[num_heads, op.batch.size.num_seqs](
        *inputs, op.decay_rates, op.dt_bias, op.cache.slots, y, *table_arguments(op.batch),
        *(x.stride(0) for x in inputs), MIN_CHUNKED_ROWS if has_chunks else _NEVER,
        **shape, V=value_dim, MAX_DRAFTS=op.cache.max_drafts, BLOCK_V=block_v, ALL_V=all_v,
        num_warps=max(1, block_k * block_v // _TILE_PER_WARP), **overlap.launch_options(), **registers,
    )  # fmt: skip
    return y
