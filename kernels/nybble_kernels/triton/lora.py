"""LoRA adapters: a kernel that shrinks each token's input to its rank components, and one that expands those."""

# out = y + B (A x), each token with the adapter in its own slot. Reference: reference/lora.py.
#
# Layout: the slots as in lora.py, in the type of the activations; x [M, K] with any row stride; each y [M, N] with any
# row stride, or its splits; components [M, parts of K, P * R] fp32; out [M, all N].
# Work: a program owns a tile of tokens and one slot. It ends at once unless some of its tokens are in that slot, and
# leaves the others to their slots' programs. Slots and ranks are read on the device, so a graph holds for any mix
# of adapters. The order of each sum depends on K and the token's own rank alone.
#
# A is only a few rows, so its K is cut into parts that give more programs work. `_lora_expand` adds them in order.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.lora import PANEL, RANK_STEP, LoraSlots
from nybble_kernels.packing import ceil_div
from nybble_kernels.triton import overlap, splits
from nybble_kernels.triton.numerics import dot, narrow
from nybble_kernels.triton.splits import load_activations

_BLOCK_M = 16
_MAX_PARTS = 8
_MIN_PART_INPUTS = 512
_PANEL = tl.constexpr(PANEL)
_RANK_STEP = tl.constexpr(RANK_STEP)


@triton.jit(do_not_specialize=["M", "P"])
def _lora_shrink(
    x_ptr, a_ptr, ranks_ptr, slots_ptr, components_ptr, M, K, P, R, stride_x, stride_a, part_inputs,
    PARTS: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    overlap.wait_for_inputs()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    part = tl.program_id(1) % PARTS
    first_row = tl.program_id(1) // PARTS * _RANK_STEP  # among the slot's P * R
    index = tl.program_id(2)
    is_own = tl.load(slots_ptr + m, m < M, other=-1) == index + 1
    rank = tl.load(ranks_ptr + index * P + first_row // R)
    if (tl.max(is_own.to(tl.int32)) > 0) & (first_row % R < rank):
        rows = first_row + tl.arange(0, _RANK_STEP)
        rows_ptr = a_ptr + (index.to(tl.int64) * P * R + rows)[None, :] * stride_a
        first = part * part_inputs
        end = tl.minimum(first + part_inputs, K)
        acc = tl.zeros((BLOCK_M, _RANK_STEP), tl.float32)
        for step in tl.range(first // _PANEL, tl.cdiv(end, _PANEL), num_stages=4):
            k = step * _PANEL + tl.arange(0, _PANEL)
            x = tl.load(x_ptr + m[:, None] * stride_x + k[None, :], is_own[:, None] & (k < K)[None, :], other=0.0)
            acc = dot(x, tl.load(rows_ptr + k[:, None]), acc)
        offsets = (m * PARTS + part)[:, None] * (P * R) + rows[None, :]
        tl.store(components_ptr + offsets, acc, is_own[:, None])


@triton.jit(do_not_specialize=["M", "P", "first_projection", "num_panels"])
def _lora_expand(
    y_ptr, components_ptr, b_ptr, scales_ptr, ranks_ptr, starts_ptr, slots_ptr, out_ptr,
    M, N, P, R, first_projection, num_panels, stride_y, split_y,
    SPLITS: tl.constexpr, PARTS: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    overlap.wait_for_inputs()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    slot = tl.program_id(2)
    is_own = tl.load(slots_ptr + m, m < M, other=-1) == slot
    if tl.max(is_own.to(tl.int32)) > 0:
        panel = tl.load(starts_ptr + 2 * first_projection + 1) + tl.program_id(1)
        projection = 0
        for later in range(1, P):
            projection += (tl.load(starts_ptr + 2 * later + 1) <= panel).to(tl.int32)
        own_panel = panel - tl.load(starts_ptr + 2 * projection + 1)
        n = tl.load(starts_ptr + 2 * projection) + own_panel * _PANEL + tl.arange(0, _PANEL)
        live = is_own[:, None] & (n < tl.load(starts_ptr + 2 * projection + 2))[None, :]
        y_columns = n - tl.load(starts_ptr + 2 * first_projection)
        acc = load_activations(y_ptr + m[:, None] * stride_y + y_columns[None, :], live, split_y, SPLITS, DTYPE)

        index = tl.maximum(slot - 1, 0).to(tl.int64)
        rank = tl.where(slot > 0, tl.load(ranks_ptr + index * P + projection), 0)
        for step in tl.range(0, tl.cdiv(rank, _RANK_STEP), num_stages=1):
            j = step * _RANK_STEP + tl.arange(0, _RANK_STEP)
            own_ptr = components_ptr + (m * PARTS)[:, None] * (P * R) + (projection * R + j)[None, :]
            components = tl.load(own_ptr, is_own[:, None], other=0.0)
            for part in tl.static_range(1, PARTS):
                components += tl.load(own_ptr + part * P * R, is_own[:, None], other=0.0)
            components *= tl.load(scales_ptr + (index * P + projection) * R + j)[None, :]
            b_rows = (index * num_panels + panel) * R + j
            b = tl.load(b_ptr + b_rows[:, None] * _PANEL + tl.arange(0, _PANEL)[None, :])
            acc = dot(narrow(components, b_ptr.dtype.element_ty), b, acc)
        tl.store(out_ptr + m[:, None] * N + n[None, :], narrow(acc, DTYPE), live)


def add_lora(x: Tensor, ys: Sequence[Tensor], lora: LoraSlots, token_slots: Tensor, dtype: torch.dtype) -> Tensor:
    """As `Backend.add_lora`, for tensors with adjacent columns. Each y is in `dtype`, or in splits."""
    M, K = x.shape
    num_slots, P, R = lora.scales.shape
    N = sum(lora.shape.widths)
    out = torch.empty((M, N), dtype=dtype, device=x.device)
    if M == 0:
        return out
    part_inputs = _MIN_PART_INPUTS * ceil_div(K, _MIN_PART_INPUTS * _MAX_PARTS)
    num_parts = ceil_div(K, part_inputs)
    components = torch.empty((M, num_parts, P * R), dtype=torch.float32, device=x.device)
    num_tiles = ceil_div(M, _BLOCK_M)
    _lora_shrink[num_tiles, num_parts * P * R // RANK_STEP, num_slots](
        x, lora.a, lora.ranks, token_slots, components, M, K, P, R, x.stride(0), lora.a.shape[3], part_inputs,
        PARTS=num_parts, BLOCK_M=_BLOCK_M, **overlap.launch_options(),
    )  # fmt: skip
    for run in _adjacent_runs(ys):
        y = ys[run.start]
        num_panels = lora.panels(run[-1]).stop - lora.panels(run.start).start
        _lora_expand[num_tiles, num_panels, num_slots + 1](
            y, components, lora.b, lora.scales, lora.ranks, lora.starts, token_slots, out,
            M, N, P, R, run.start, lora.b.shape[1], *splits.strides(y),
            SPLITS=splits.count(y), PARTS=num_parts, BLOCK_M=_BLOCK_M, **overlap.launch_options(),
        )  # fmt: skip
    return out


def _adjacent_runs(ys: Sequence[Tensor]) -> Iterator[range]:
    """The runs of `ys` that are consecutive columns of one matmul's result, and so take one launch."""
    first = 0
    for index in range(1, len(ys) + 1):
        if index == len(ys) or not _follows(ys[index], ys[index - 1]):
            yield range(first, index)
            first = index


def _follows(y: Tensor, before: Tensor) -> bool:
    is_same_tensor = y.untyped_storage() is before.untyped_storage() and y.stride() == before.stride()
    return is_same_tensor and y.storage_offset() == before.storage_offset() + before.shape[1]
