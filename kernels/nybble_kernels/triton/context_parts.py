"""Cuts a decoding token's context into parts, and merges the attention over each."""

# A step that only decodes has too few queries to fill a device, so several programs share a context (as in
# Flash-Decoding). The cuts depend on the token's own position and the model's heads alone. Its sums are therefore
# the same in any such batch and under any --max-model-len, and a context of 2,000 tokens fills the card.
#
#   parts   [num_tokens, MAX_PARTS, heads * D] fp32   each part's attention
#   masses  [num_tokens, MAX_PARTS, heads]     fp32   log2 of its softmax denominator
#
# Work of the merge: one program owns BLOCK columns of a token. It reads only the parts that the token has, and
# can end in an input transform. A head's sink joins here, once, as a part whose attention is zero.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import overlap
from nybble_kernels.triton.numerics import LOG2_E, narrow
from nybble_kernels.triton.transform import scale_and_rotate, source_columns, transform_arguments

_PART_POSITIONS = 128
_STREAM_PROGRAMS = 256  # that one long context gets: two for each of an H100's SMs
_LATENT_PART_HEADS = 1024  # parts times heads: 2 MiB of results a token, for latents of 512
_BLOCK = 128
MAX_MERGED_HADAMARD = _BLOCK  # a larger block would leave the merge too few programs


class Partition(NamedTuple):
    """A context gets a part for each `positions`, until there are `max_parts`. Then the parts grow."""

    positions: int
    max_parts: int


def partition(kv_heads: int, max_length: int) -> Partition:
    """Each KV head has programs of its own, so a model with few gets more and shorter parts.

    `max_length` moves no cut. It only leaves out the parts that no context can have.
    """
    positions = min(_PART_POSITIONS, 16 * kv_heads)
    max_parts = min(64, max(8, _STREAM_PROGRAMS // kv_heads))
    return Partition(positions, min(max_parts, ceil_div(max_length, positions)))


def latent_partition(num_heads: int, max_length: int) -> Partition:
    """As `partition`, for latent attention. A part's result has a whole latent for each head, so parts are few."""
    max_parts = min(32, max(8, _LATENT_PART_HEADS // num_heads))
    return Partition(_PART_POSITIONS, min(max_parts, ceil_div(max_length, _PART_POSITIONS)))


@triton.jit
def count_parts(length, POSITIONS: tl.constexpr, MAX_PARTS: tl.constexpr):
    """The parts of a context of `length` visible positions. Padding has none."""
    return tl.minimum(tl.cdiv(length, POSITIONS), MAX_PARTS)


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["positions_ptr"])
def _merge(
    parts_ptr, masses_ptr, sinks_ptr, positions_ptr, gather_ptr, scale_ptr, y_ptr, K, window,
    HEADS: tl.constexpr, D: tl.constexpr, POSITIONS: tl.constexpr, MAX_PARTS: tl.constexpr,
    HADAMARD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, has_source = source_columns(gather_ptr, k, K)
    num_parts = count_parts(tl.minimum(tl.load(positions_ptr + token) + 1, window), POSITIONS, MAX_PARTS)
    if scale_ptr is not None:
        overlap.prefetch_vector(scale_ptr + tl.program_id(1) * BLOCK, tl.minimum(BLOCK, K - tl.program_id(1) * BLOCK))
    overlap.wait_for_inputs()

    # All loads come first, so that they are in flight together. A thread then needs no other's values.
    masses, parts = (), ()
    peak = tl.full((BLOCK,), -1e30, tl.float32)  # finite, so that padding never computes inf - inf
    for part in tl.static_range(MAX_PARTS):
        row = token * MAX_PARTS + part
        live = tl.where(has_source, num_parts, 0) > part
        masses += (tl.load(masses_ptr + row * HEADS + source // D, live, other=float("-inf")),)
        parts += (tl.load(parts_ptr + row * (HEADS * D) + source, live, other=0.0),)
    for part in tl.static_range(MAX_PARTS):
        peak = tl.maximum(peak, masses[part])
    total, acc = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + source // D, has_source, other=0.0) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    for part in tl.static_range(MAX_PARTS):
        weight = tl.exp2(masses[part] - peak)
        total += weight
        acc += weight * parts[part]
    x = narrow(acc / tl.maximum(total, 0.5), DTYPE).to(tl.float32)  # only the total of padding is below 1
    y = scale_and_rotate(x, scale_ptr, k, K, HADAMARD)
    tl.store(y_ptr + token * K + k, narrow(y, DTYPE), k < K)


def merge_parts(
    parts: Tensor,
    masses: Tensor,
    sinks: Tensor | None,
    positions: Tensor,
    window: int,
    cuts: Partition,
    transform: InputTransform | None,
    dtype: torch.dtype,
) -> Tensor:
    """The attention over whole contexts, [num_tokens, heads * D], or the transform of that."""
    num_tokens, _, width = parts.shape
    heads = masses.shape[2]
    K = width if transform is None else transform.width(width)
    gather, scale, hadamard = transform_arguments(transform)
    y = torch.empty((num_tokens, K), dtype=dtype, device=parts.device)
    _merge[num_tokens, ceil_div(K, _BLOCK)](
        parts, masses, sinks, positions, gather, scale, y, K, window,
        HEADS=heads, D=width // heads, POSITIONS=cuts.positions, MAX_PARTS=cuts.max_parts,
        HADAMARD=hadamard, BLOCK=_BLOCK, num_warps=4, **overlap.launch_options(),
    )  # fmt: skip
    return y
