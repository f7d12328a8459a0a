"""The short causal convolution, which can include the activation function after it."""

# Reference: reference/recurrent.py, whose layout of a slot this shares.
#
# Layout: x [M, N] with any row stride, which is N of the WIDTH channels; taps [TAPS, WIDTH] fp32; y [M, WIDTH].
#
# Work: only the first TAPS - 1 rows of an entry depend on its slot.
#
#   _convolve_rows     In a step with a prompt, takes the whole batch for one sequence. It needs no table.
#   _convolve_entries  One program owns BLOCK channels of an entry. It computes those first rows again, or in a step
#                      that only decodes all the rows, and then writes the slot. So no other program touches that part
#                      of the slot, and the source may be the slot itself.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs
# mypy: disable-error-code="assignment"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.backend import Activation
from nybble_kernels.oplist import ops
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, ptx
from nybble_kernels.triton.activate import activation
from nybble_kernels.triton.numerics import narrow
from nybble_kernels.triton.state_table import TABLE_POINTERS, only_decodes, read_rows, read_slots, table_arguments

_ENTRY_BLOCK = 512
_BLOCK_M, _BLOCK_N = 16, 128


@triton.jit
def _finish(y, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """The result in DTYPE. The convolution is rounded before an activation, as the separate ops would round it."""
    if KIND is not None:
        y = activation(narrow(y, DTYPE).to(tl.float32), KIND)
    return narrow(y, DTYPE)


@triton.jit(do_not_specialize=["M"])
def _convolve_rows(
    x_ptr, taps_ptr, y_ptr, M, N, stride_x,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, KIND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live = (m < M) & (n < N)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tap in tl.static_range(TAPS):
        row = m + (tap + 1 - TAPS)
        x = tl.load(x_ptr + row * stride_x + n, live & (row >= 0), other=0.0).to(tl.float32)
        y += x * tl.load(taps_ptr + tap * WIDTH + n, n < N, other=0.0)
    tl.store(y_ptr + m * WIDTH + n, _finish(y, KIND, y_ptr.dtype.element_ty), live)


@triton.jit
def _load_input(x_ptr, stride_x, past_ptr, source, row, n, N, WIDTH: tl.constexpr):
    """An entry's input at a row, in fp32. Negative rows lie before `past_ptr` in its source, or else are zeros."""
    new = tl.load(x_ptr + tl.cast(row, tl.int64) * stride_x, n < tl.where(row >= 0, N, 0), other=0.0).to(tl.float32)
    past = tl.load(past_ptr + row * WIDTH, n < tl.where((row < 0) & (source >= 0), N, 0), other=0.0)
    return tl.where(row >= 0, new, past)


@triton.jit(do_not_specialize=["max_rows"], do_not_specialize_on_alignment=TABLE_POINTERS)
def _convolve_entries(
    x_ptr, taps_ptr, cache_ptr, y_ptr, starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr,
    N, stride_x, stride_slot, max_rows,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    KEPT: tl.constexpr = TAPS - 1
    table = starts_ptr, sources_ptr, slots_ptr, accepted_ptr, drafts_ptr
    start, num_known, num_drafts = read_rows(table, tl.program_id(1))
    source, num_accepted, slot = read_slots(table, tl.program_id(1))
    overlap.wait_for_inputs()
    if num_known == 0:
        return

    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = n < N
    x_ptr += start * stride_x + n
    # The saved drafts follow the state, so those that were accepted only move its end along.
    past_ptr = cache_ptr + source * stride_slot + (KEPT + num_accepted) * WIDTH + n
    kept = ()
    for index in tl.static_range(KEPT):
        kept += (_load_input(x_ptr, stride_x, past_ptr, source, num_known - KEPT + index, n, N, WIDTH),)
    for row in range(tl.minimum(num_known + num_drafts, max_rows)):
        y = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            x = _load_input(x_ptr, stride_x, past_ptr, source, row - KEPT + tap, n, N, WIDTH)
            y += x * tl.load(taps_ptr + tap * WIDTH + n, live, other=0.0)
        tl.store(y_ptr + (start + row) * WIDTH + n, _finish(y, KIND, y_ptr.dtype.element_ty), live)

    tl.debug_barrier()  # every thread has read the source
    slot_ptr = cache_ptr + slot * stride_slot + n
    for index in tl.static_range(KEPT):
        tl.store(slot_ptr + index * WIDTH, kept[index], live)
    for draft in range(num_drafts):
        saved = tl.load(x_ptr + (num_known + draft).to(tl.int64) * stride_x, live, other=0.0)
        tl.store(slot_ptr + (KEPT + draft) * WIDTH, saved.to(tl.float32), live)


def causal_conv(parts: Sequence[Tensor], op: ops.CausalConv, kind: Activation | None) -> Tensor:
    """The result of `op`, or its activation. In place of `op.x` it takes `parts` side by side, with a launch each."""
    taps, slots = op.taps.contiguous(), op.cache.slots
    M, (num_taps, width) = len(parts[0]), taps.shape
    y = torch.empty((M, width), dtype=op.out.dtype, device=slots.device)
    if M == 0:
        return y
    constants = {"WIDTH": width, "TAPS": num_taps, "KIND": kind, **overlap.launch_options()}
    max_rows = M if only_decodes(op.batch) else num_taps - 1
    first = 0
    for x in parts:
        N = x.shape[1]
        own_taps, own_slots, own_y = taps[:, first:], slots[:, first:], y[:, first:]
        if not only_decodes(op.batch):
            _convolve_rows[ceil_div(M, _BLOCK_M), ceil_div(N, _BLOCK_N)](
                x, own_taps, own_y, M, N, x.stride(0), BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, **constants
            )
        _convolve_entries[ceil_div(N, _ENTRY_BLOCK), op.batch.size.num_seqs](
            x, own_taps, own_slots, own_y, *table_arguments(op.batch), N, x.stride(0), slots.stride(0), max_rows,
            BLOCK=_ENTRY_BLOCK, **constants, **ptx.register_limit(128),
        )  # fmt: skip
        first += N
    return y
