"""Sizes the KV cache, which has a pool of blocks for each cache group."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.architecture.spec import ModelSpec
from nybble_model.architecture.state import CacheGroup
from nybble_model.planning.sharding import Shard

# The prefix cache's size where it may not take all the memory: on a CPU, and in a windowed pool when room is short.
PREFIX_CACHE_BLOCKS = 16384 // KV_BLOCK


def usual_kv_bytes(spec: ModelSpec, *, on_gpu: bool) -> int:
    """The bytes of an element of the cache, in the type that a server chooses by itself."""
    return 4 if spec.fragile_keys and not on_gpu else 2


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int) -> list[int]:
    """The bytes that a shard keeps for one position, in each cache group."""
    by_group = dict.fromkeys(spec.cache_groups, 0)
    for state in spec.states(shard.layers):
        by_group[state.group] += state.token_bytes(shard.rank.size, shard.rank.index, element_bytes)
    return list(by_group.values())


def slot_bytes(spec: ModelSpec, shard: Shard, max_drafts: int) -> int:
    """The bytes of recurrent state that a shard keeps for one sequence, or in one snapshot."""
    states = spec.recurrent_states(shard.layers)
    return sum(state.slot_bytes(shard.rank.size, shard.rank.index, max_drafts) for state in states)


def blocks_needed(group: CacheGroup, length: int, num_seqs: int, num_tokens_in_flight: int) -> int:
    """The most blocks of a group's pool that `num_seqs` sequences of `length` tokens hold at once."""
    whole = num_seqs * ceil_div(length, KV_BLOCK)
    if group.window is None:
        return whole
    # A sequence keeps its window and the tokens being computed, and both ends may lie inside a block.
    windows = num_seqs * (ceil_div(group.window, KV_BLOCK) + 2)
    return min(whole, windows + ceil_div(num_tokens_in_flight, KV_BLOCK))


@dataclass(frozen=True, slots=True, kw_only=True)
class KVBudget:
    """The memory that the ranks have for their caches. Every rank has the same number of blocks in a pool."""

    groups: Sequence[CacheGroup]
    block_bytes: Sequence[Sequence[int]]  # by rank, then by group
    room_bytes: Sequence[int]  # by rank; it may be negative
    num_tokens_in_flight: int  # the most that the steps under way compute together
    slot_bytes: Sequence[int]  # of one sequence's recurrent state, by rank
    num_slots: int = 1  # that lie beside the pools

    def with_slots(self, num_slots: int) -> "KVBudget":
        """The budget of pools that have so many slots beside them."""
        return replace(self, num_slots=num_slots)

    def slots_beside(self, num_blocks: Sequence[int]) -> int:
        """The most slots that fit beside pools of those sizes, for a model with recurrent state."""
        pools = self.with_slots(0)
        spare_bytes = [room - pools.nbytes(rank, num_blocks) for rank, room in enumerate(self.room_bytes)]
        if min(spare_bytes) < 0:
            return 0
        return min(spare // size for spare, size in zip(spare_bytes, self.slot_bytes, strict=True) if size)

    def blocks_for(self, length: int, num_seqs: int = 1) -> list[int]:
        """The size of each pool that `num_seqs` sequences of `length` tokens need."""
        return [blocks_needed(group, length, num_seqs, self.num_tokens_in_flight) for group in self.groups]

    def nbytes(self, rank: int, num_blocks: Sequence[int]) -> int:
        """What pools of those sizes take on a rank, with the slots."""
        pools_bytes = sum(count * size for count, size in zip(num_blocks, self.block_bytes[rank], strict=True))
        return pools_bytes + self.num_slots * self.slot_bytes[rank]

    def holds(self, num_blocks: Sequence[int]) -> bool:
        """Whether every rank has room for pools of those sizes."""
        return all(self.nbytes(rank, num_blocks) <= room for rank, room in enumerate(self.room_bytes))

    def longest_context(self, limit: int, num_seqs: int = 1) -> int:
        """The greatest length, up to `limit`, at which `num_seqs` sequences fit. 0 if there is none."""
        lengths = range(1, limit + 1)
        return bisect.bisect_left(lengths, True, key=lambda length: not self.holds(self.blocks_for(length, num_seqs)))

    def pool_sizes(self, length: int, max_num_seqs: int) -> list[int]:
        """The pools that a server takes, given that one sequence of `length` tokens fits.

        Running sequences come first. But a windowed pool that held only their windows would forget every shared
        prefix, so it also gets room for the prefix cache, and then whatever the others leave.
        """
        needed = self.blocks_for(length, max_num_seqs)
        whole = max_num_seqs * ceil_div(length, KV_BLOCK)
        most = [whole] * len(self.groups)
        if self.holds(needed):
            return self.grow(needed, most)
        with_prefixes = [min(whole, num_blocks + PREFIX_CACHE_BLOCKS) for num_blocks in needed]
        return self.grow(self.grow(self.blocks_for(length), with_prefixes), most)

    def grow(self, num_blocks: Sequence[int], most: Sequence[int]) -> list[int]:
        """Grow pools that fit as far as there is room: all alike, since short sequences use as much of each."""

        def grown(num_extra: int) -> list[int]:
            return [min(own + num_extra, limit) for own, limit in zip(num_blocks, most, strict=True)]

        extras = range(1, max(most) + 1)
        return grown(bisect.bisect_left(extras, True, key=lambda num_extra: not self.holds(grown(num_extra))))
