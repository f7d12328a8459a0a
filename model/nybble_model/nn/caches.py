"""Allocates the state that layers keep for requests."""

from collections.abc import Iterable, Mapping
from typing import Any

from nybble_kernels.backend import Backend, KVCache, SlotCache
from nybble_model.architecture.state import CacheGroup, PagedState, RecurrentState
from nybble_model.planning.sharding import TensorRank


def new_caches(
    ops: Backend[Any], states: Iterable[PagedState], rank: TensorRank, num_blocks: Mapping[CacheGroup, int]
) -> dict[str, KVCache]:
    """A tensor rank's KV caches for `states`, by name."""
    caches = {}
    for state in states:
        if state.rope_dim is None:
            _, kv_heads = state.heads.heads(rank.size, rank.index)
            caches[state.name] = ops.new_kv_cache(num_blocks[state.group], len(kv_heads), state.heads.head_dim)
        else:
            caches[state.name] = ops.new_latent_cache(num_blocks[state.group], state.heads.head_dim, state.rope_dim)
    return caches


def new_slot_caches(
    ops: Backend[Any], states: Iterable[RecurrentState], rank: TensorRank, num_slots: int, max_drafts: int = 0
) -> dict[str, SlotCache]:
    """A tensor rank's slots for `states`, by name."""
    return {
        state.name: ops.new_slot_cache(num_slots, state.slot_size(rank.size, rank.index, max_drafts), max_drafts)
        for state in states
    }
