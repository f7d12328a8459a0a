"""The cases of hybrid models' layers: the short convolution, the delta rule and latent attention.

Only a back end knows how it lays out a state. So a recurrent case first runs steps that write one, and its result,
that of the last step, is right only if they wrote it rightly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nybble_kernels.backend import KVCache, SlotCache
from nybble_kernels.batch import KV_BLOCK, NO_SLOT, Batch, StateTable, make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import (
    PREFILL_TOKENS,
    Call,
    Case,
    Ops,
    activations,
    decoding_spans,
    exact_values,
    head_size,
    prefill_spans,
)
from nybble_kernels.slots import conv_slot_size, delta_slot_size
from nybble_kernels.weights import DenseWeight

_LATENT_HEADS = 20  # as in GLM-4.7-Flash. They fill no tile.


class StateEntry(NamedTuple):
    """One entry of a `StateTable`."""

    num_rows: int
    source: int
    slot: int
    num_accepted: int = 0
    num_drafts: int = 0


def state_batch(entries: Sequence[StateEntry], device: torch.device | str = "cpu") -> Batch:
    """A batch for the recurrent ops, which read only its `StateTable`."""
    batch = make_batch(
        [range(entry.num_rows) for entry in entries], [[0] * entry.num_rows for entry in entries], device=device
    )
    _, sources, slots, num_accepted, num_drafts = (
        torch.tensor(column, dtype=torch.int32, device=device) for column in zip(*entries, strict=True)
    )
    table = StateTable(
        starts=batch.seq_starts, sources=sources, slots=slots, num_accepted=num_accepted, num_drafts=num_drafts
    )
    return replace(batch, states=table)


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvShape:
    """The sizes of a short convolution."""

    num_channels: int
    kernel_size: int

    @property
    def input_width(self) -> int:
        return self.num_channels

    def slot_size(self, max_drafts: int) -> int:
        return conv_slot_size(self.num_channels, self.kernel_size, max_drafts)

    def bind(self, ops: Ops, x: Tensor, cache: SlotCache, batch: Batch) -> Callable[[], Tensor]:
        """The op on x, with random taps."""
        taps = inputs.randn(self.kernel_size, self.num_channels).to(ops.device)
        return partial(ops.causal_conv, x, taps, cache, batch)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaShape:
    """The sizes of a delta rule."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        """Of q, k, v, a and b."""
        key_width, num_heads = self.num_key_heads * self.key_dim, self.num_value_heads
        return [key_width, key_width, num_heads * self.value_dim, num_heads, num_heads]

    @property
    def input_width(self) -> int:
        return sum(self.widths)

    def slot_size(self, max_drafts: int) -> int:
        return delta_slot_size(self.num_value_heads, self.key_dim, self.value_dim, max_drafts)

    def bind(self, ops: Ops, x: Tensor, cache: SlotCache, batch: Batch) -> Callable[[], Tensor]:
        """The op on the columns of x. Its first head remembers a hundred tokens, and its last hardly one."""
        q, k, v, a, b = x.split(self.widths, dim=1)
        rates = torch.logspace(-2, 1, self.num_value_heads).to(ops.device)
        dt_bias = inputs.randn(self.num_value_heads).to(ops.device)
        return partial(
            ops.delta_rule, q, k, v, a.float(), b.float(), rates, dt_bias, cache, batch, key_dim=self.key_dim
        )


_NUM_SLOTS = 4
_MAX_DRAFTS = 3
# The steps of each recurrent case. They read and write slots in each of the ways that an engine does.
_SCHEDULES = {
    "decode": [
        [StateEntry(num_rows, NO_SLOT, slot) for slot, num_rows in enumerate((5, 1, 2, 7))],
        [StateEntry(1, slot, slot) for slot in (0, 1, 2, 3)],
        [StateEntry(1, slot, slot) for slot in (2, 0, 3, 1)],
    ],
    "prefill": [
        [StateEntry(70, NO_SLOT, 1)],
        [StateEntry(PREFILL_TOKENS - 7, 1, 1), StateEntry(7, NO_SLOT, 0)],
    ],
    # Slot 0 becomes a snapshot, with drafts that two sequences accept in different parts.
    "drafts": [
        [StateEntry(9, NO_SLOT, 0, num_drafts=3), StateEntry(3, NO_SLOT, 3, num_drafts=2)],
        [StateEntry(4, 0, 1, 2, 3), StateEntry(3, 3, 3, 1, 2)],
        [StateEntry(4, 1, 1, 3, 3), StateEntry(2, 0, 2, 1, 1), StateEntry(1, 3, 3, 0, 0)],
    ],
}


def hybrid_cases(width: int) -> Iterator[Case]:
    """Each op in a decode step and in a step with a prompt, and the recurrent ones with drafts and a snapshot too."""
    head_dim = head_size(width)
    num_heads = width // head_dim
    shapes: dict[str, ConvShape | DeltaShape] = {
        "convolution {}": ConvShape(num_channels=2 * width, kernel_size=4),
        "convolution {}, ragged": ConvShape(num_channels=width - 20, kernel_size=3),
        "delta rule {}": DeltaShape(
            num_key_heads=num_heads // 2, num_value_heads=num_heads, key_dim=head_dim, value_dim=head_dim
        ),
        "delta rule {}, ragged": DeltaShape(num_key_heads=1, num_value_heads=3, key_dim=24, value_dim=head_dim + 12),
    }
    for name, shape in shapes.items():
        for kind, steps in _SCHEDULES.items():
            if kind == "drafts" or "ragged" not in name:
                num_tokens = sum(entry.num_rows for entry in steps[-1])
                bind = partial(_recurrent, shape, steps, shows_bandwidth=name.format(kind) == "delta rule decode")
                yield Case(name.format(kind), num_tokens, bind)

    for suffix, kv_dtype in (("", None), (", int8 KV", torch.int8)):
        for kind, spans in (("decode", decoding_spans(width)), ("prefill", prefill_spans(width))):
            yield Case(f"latent {kind}{suffix}", sum(map(len, spans)), partial(_latent, width, spans, kv_dtype))
    for num_tokens in (1, PREFILL_TOKENS):
        yield Case("head product", num_tokens, partial(_head_linear, min(512, width // 4), head_dim))
    yield Case("head product, ragged", PREFILL_TOKENS, partial(_head_linear, 44, 20))


def _recurrent(
    shape: ConvShape | DeltaShape, steps: list[list[StateEntry]], ops: Ops, num_tokens: int, *, shows_bandwidth: bool
) -> Call:
    cache = ops.new_slot_cache(_NUM_SLOTS, shape.slot_size(_MAX_DRAFTS), _MAX_DRAFTS)
    cache.slots.fill_(torch.nan)
    runs = []
    for seed, entries in enumerate(steps):
        batch = state_batch(entries, ops.device)
        x = activations(ops, batch.size.num_tokens, shape.input_width, seed=seed)
        runs.append(shape.bind(ops, x, cache, batch))
    for run in runs[:-1]:
        run()
    return Call(runs[-1], 4 * num_tokens * shape.slot_size(0) if shows_bandwidth else None)


def fill_latent_cache(ops: Ops, cache: KVCache, rope_dim: int) -> None:
    """As `fill_cache`, for the pages of latent attention."""
    num_blocks = len(cache.values)
    pages = make_batch([range(KV_BLOCK)] * num_blocks, [[block] for block in range(num_blocks)], device=ops.device)
    widths = [cache.head_dim, rope_dim]
    latent, k_rope = activations(ops, num_blocks * KV_BLOCK, sum(widths)).split(widths, dim=1)
    ops.latent_attention(latent, k_rope, latent, k_rope, cache, pages, group=0, scale=1.0)


def _latent(width: int, spans: list[range], kv_dtype: torch.dtype | None, ops: Ops, num_tokens: int) -> Call:
    latent_dim, rope_dim = min(512, width // 2), head_size(width) // 2
    tables, num_blocks = inputs.shuffled_tables([span.stop for span in spans])
    cache = ops.with_kv_dtype(kv_dtype or ops.kv_dtype).new_latent_cache(num_blocks, latent_dim, rope_dim)
    fill_latent_cache(ops, cache, rope_dim)

    widths = [_LATENT_HEADS * latent_dim, _LATENT_HEADS * rope_dim, latent_dim, rope_dim]
    q_latent, q_rope, latent, k_rope = activations(ops, num_tokens, sum(widths), seed=2).split(widths, dim=1)
    batch = make_batch(spans, tables, device=ops.device)
    scale = (latent_dim + rope_dim) ** -0.5
    return Call(partial(ops.latent_attention, q_latent, q_rope, latent, k_rope, cache, batch, group=0, scale=scale))


def _head_linear(num_outputs: int, num_inputs: int, ops: Ops, num_tokens: int) -> Call:
    weight = DenseWeight(exact_values(_LATENT_HEADS * num_outputs, num_inputs))
    heads = ops.load_experts(weight, None, _LATENT_HEADS)
    return Call(partial(ops.head_linear, activations(ops, num_tokens, _LATENT_HEADS * num_inputs, seed=1), heads))
