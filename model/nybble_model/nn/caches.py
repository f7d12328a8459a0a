"""Allocates the state that layers keep for requests."""

from collections.abc import Iterable, Mapping
from typing import Any

from nybble_kernels.backend import Backend, KVCache
from nybble_model.architecture.state import CacheGroup, PagedState
from nybble_model.planning.sharding import TensorRank


def new_caches(
    ops: Backend[Any], states: Iterable[PagedState], rank: TensorRank, num_blocks: Mapping[CacheGroup, int]
) -> dict[str, KVCache]:
    """A tensor rank's KV caches for `states`, by name."""
    caches = {}
    for state in states:
        _, kv_heads = state.heads.heads(rank.size, rank.index)
        caches[state.name] = ops.new_kv_cache(num_blocks[state.group], len(kv_heads), state.heads.head_dim)
    return caches
