"""The ops with recurrent state, one sequence at a time. Gradients pass through their inputs, and not through slots.

A slot holds its state and then the saved inputs of drafts:

    causal_conv   [kernel_size - 1, C] inputs, the oldest first  |  [max_drafts, C] inputs
    delta_rule    [value heads, key_dim, value_dim]              |  [max_drafts, value heads, key | value | g | beta]
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nybble_kernels.backend import UNIT_LENGTH_EPS, SlotCache
from nybble_kernels.batch import NO_SLOT, Batch
from nybble_kernels.slots import conv_slot_size, delta_slot_size

_CHUNK_TOKENS = 64  # that the delta rule takes at a time


class _Entry(NamedTuple):
    """One entry of a `StateTable`."""

    rows: slice
    source: int
    slot: int
    num_accepted: int
    num_known: int  # the rows before its drafts
    num_drafts: int


def _entries(batch: Batch) -> Iterator[_Entry]:
    table = batch.states
    assert table is not None, "a recurrent op needs the batch's StateTable"
    columns = [column.tolist() for column in (table.sources, table.slots, table.num_accepted, table.num_drafts)]
    spans = pairwise(table.starts.tolist())
    for (start, end), source, slot, num_accepted, num_drafts in zip(spans, *columns, strict=True):
        if slot != NO_SLOT:
            yield _Entry(slice(start, end), source, slot, num_accepted, end - start - num_drafts, num_drafts)


def _joined(outputs: list[Tensor], num_tokens: int) -> Tensor:
    """The entries' outputs, and then zeros for any rows of padding."""
    out = torch.cat(outputs).flatten(1)
    return F.pad(out, (0, 0, 0, num_tokens - len(out)))


def causal_conv(x: Tensor, taps: Tensor, cache: SlotCache, batch: Batch) -> Tensor:
    """As `Backend.causal_conv`, with an fp32 result."""
    kernel_size, num_channels = taps.shape
    assert cache.slots.shape[1] == conv_slot_size(num_channels, kernel_size, cache.max_drafts)
    num_kept = kernel_size - 1
    slots = cache.slots.view(len(cache.slots), -1, num_channels)
    outputs = []
    for entry in _entries(batch):
        if entry.source == NO_SLOT:
            earlier = taps.new_zeros(num_kept, num_channels)
        else:  # the drafts follow the state, so those that were accepted only move the window along
            earlier = slots[entry.source, entry.num_accepted : entry.num_accepted + num_kept]
        inputs = torch.cat([earlier, x[entry.rows].float()])
        num_rows = len(inputs) - num_kept
        out = inputs[:num_rows] * taps[0]
        for tap in range(1, kernel_size):
            out = out + inputs[tap : tap + num_rows] * taps[tap]
        outputs.append(out)
        slots[entry.slot, : num_kept + entry.num_drafts] = inputs[entry.num_known :].detach()
    return _joined(outputs, len(x))


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    decay_rates: Tensor,
    dt_bias: Tensor,
    cache: SlotCache,
    batch: Batch,
    key_dim: int,
) -> Tensor:
    """As `Backend.delta_rule`, with an fp32 result."""
    num_heads = len(decay_rates)
    value_dim = v.shape[1] // num_heads
    assert cache.slots.shape[1] == delta_slot_size(num_heads, key_dim, value_dim, cache.max_drafts)
    state_size = num_heads * key_dim * value_dim
    states = torch.unflatten(cache.slots[:, :state_size], 1, (num_heads, key_dim, value_dim))
    saved = torch.unflatten(cache.slots[:, state_size:], 1, (cache.max_drafts, num_heads, key_dim + value_dim + 2))

    queries = _unit_heads(q, key_dim, num_heads) * key_dim**-0.5
    log_decays = -decay_rates * F.softplus(a.float() + dt_bias)
    values = torch.unflatten(v.float(), 1, (num_heads, value_dim))
    gates = torch.stack([log_decays, b.float().sigmoid()], dim=2)
    updates = torch.cat([_unit_heads(k, key_dim, num_heads), values, gates], dim=2)  # as a slot saves them

    outputs = []
    for entry in _entries(batch):
        if entry.source == NO_SLOT:
            state = states.new_zeros(states.shape[1:])
        else:
            state = states[entry.source].clone()
            if entry.num_accepted:
                accepted = saved[entry.source, : entry.num_accepted].clone()
                _, state = _scan(torch.zeros_like(accepted[..., :key_dim]), accepted, state)

        known_queries, draft_queries = queries[entry.rows].split([entry.num_known, entry.num_drafts])
        known, drafts = updates[entry.rows].split([entry.num_known, entry.num_drafts])
        out, state = _scan(known_queries, known, state)
        outputs.append(out)
        states[entry.slot] = state.detach()
        if entry.num_drafts:
            out, _ = _scan(draft_queries, drafts, state)
            outputs.append(out)
            saved[entry.slot, : entry.num_drafts] = drafts.detach()
    return _joined(outputs, len(v))


def _unit_heads(x: Tensor, key_dim: int, num_value_heads: int) -> Tensor:
    """[num_tokens, value heads, key_dim]: the query or the key of each value head, scaled to unit length."""
    heads = torch.unflatten(x.float(), 1, (-1, key_dim))
    heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + UNIT_LENGTH_EPS)
    return heads.repeat_interleave(num_value_heads // heads.shape[1], dim=1)


def _scan(queries: Tensor, updates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, and the state after them. For a gradient it keeps one state a chunk."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (queries, updates, state))
    outputs = []
    for chunk in zip(queries.split(_CHUNK_TOKENS), updates.split(_CHUNK_TOKENS), strict=True):
        if needs_gradient:
            out, state = checkpoint(_advance, *chunk, state, use_reentrant=False)
        else:
            out, state = _advance(*chunk, state)
        outputs.append(out)
    return torch.cat(outputs), state


def _advance(queries: Tensor, updates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk, as matmuls. Yang et al., "Gated Delta Networks: Improving Mamba2 with Delta Rule" (2025).

    With d(t, s) for the decay from token s to token t, and token 0 standing for the chunk's start,

        S_t = d(t, 0) S_0 + sum over s <= t of d(t, s) k_s u_s^T
        u_t = beta_t (v_t - d(t, 0) S_0^T k_t - sum over s < t of d(t, s) (k_t . k_s) u_s)

    so the corrections u solve one triangular system.
    """
    _, key_dim, value_dim = state.shape
    q = queries.transpose(0, 1)  # [heads, tokens, key_dim]
    k, v, log_decays, beta = updates.transpose(0, 1).split([key_dim, value_dim, 1, 1], dim=2)
    # Each span has a sum of its own. A difference of running sums would lose a small decay after a large one.
    log_between = log_decays.expand(-1, -1, len(queries)).tril(-1).cumsum(1)
    between = log_between.exp().tril()  # [heads, t, s]
    since_start = log_decays.cumsum(1).exp()  # [heads, t, 1]

    system = beta * (k @ k.mT) * between
    targets = beta * (v - since_start * (k @ state))
    corrections = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
    out = since_start * (q @ state) + ((q @ k.mT) * between) @ corrections
    state = since_start[:, -1:] * state + (k.mT * between[:, -1:]) @ corrections
    return out.transpose(0, 1), state
