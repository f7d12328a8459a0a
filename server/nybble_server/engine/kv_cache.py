"""Keeps each sequence's block tables: one for each cache group, over that group's pool.

A group with a sliding window gives back the blocks that have left it. Their entries stay in the table, so
that position p is always in entry p // block_size, and no kernel reads them:

    full attention    [ 4  9  2  7  5 ]
    window            [ -  -  -  3  8 ]     the first three are released
"""

from collections.abc import Callable
from dataclasses import dataclass

from nybble_server.engine.block_pool import BlockPool, PrefixKeys
from nybble_server.engine.plan import Limits


@dataclass(frozen=True, slots=True)
class BlockTables:
    """The blocks of one running sequence, by cache group."""

    blocks: list[list[int]]
    num_released: list[int]  # the entries at the start of each table that it no longer holds


class KVCacheManager:
    """Allocates blocks in all cache groups together, and looks prefixes up in them."""

    def __init__(self, limits: Limits, num_kept_blocks: int) -> None:
        self._block_size = limits.block_size
        self._windows = [pool.window for pool in limits.pools]
        self.pools = [BlockPool(pool.num_blocks, num_kept_blocks) for pool in limits.pools]

    @property
    def usage(self) -> float:
        """The share of blocks in use in the fullest pool, which is the one that limits the batch."""
        return max([pool.num_used / pool.num_blocks for pool in self.pools])

    def cached_length(
        self, tokens: list[int], keys: PrefixKeys, has_snapshot: Callable[[bytes], bool] | None = None
    ) -> int:
        """The most positions that a sequence can skip: every group must have the blocks that the next one reads.

        The last token is never skipped, since a cached position has no logits. A model with recurrent state also
        needs a snapshot under the key of the last block skipped.
        """
        last_misses = [-1] * len(self.pools)
        length = 0
        for index in range((len(tokens) - 1) // self._block_size):
            key = keys.of(tokens, index)
            end = (index + 1) * self._block_size
            is_usable = has_snapshot is None or has_snapshot(key)
            for group, pool in enumerate(self.pools):
                if not pool.is_cached(key):
                    if self._windows[group] is None:
                        return length
                    last_misses[group] = index
                if last_misses[group] >= self._first_visible_block(group, end):
                    is_usable = False
            if is_usable:
                length = end
        return length

    def allocate(self, tokens: list[int], keys: PrefixKeys, cached_length: int) -> BlockTables | None:
        """Tables for a sequence that starts at `cached_length`, or None if too few blocks are free.

        It gets blocks for all its tokens, or it would soon be preempted. In a windowed group, those of the window
        and of a short chunk are enough.
        """
        num_cached_blocks = cached_length // self._block_size
        wanted = []
        for group, pool in enumerate(self.pools):
            first = self._first_visible_block(group, cached_length)
            shared = pool.find(keys.of(tokens, index) for index in range(first, num_cached_blocks))
            length = len(tokens)
            window = self._windows[group]
            if window is not None:
                length = min(length, max(cached_length, window) + 2 * self._block_size)
            num_new = self._num_blocks_for(length) - num_cached_blocks
            if not pool.has_room(num_new, shared):
                return None
            wanted.append((first, shared, num_new))

        tables = BlockTables([], [])
        for pool, (first, shared, num_new) in zip(self.pools, wanted, strict=True):
            tables.blocks.append([0] * first + pool.acquire(num_new, shared))
            tables.num_released.append(first)
        return tables

    def capacity(self, tables: BlockTables) -> int:
        """The greatest length to which `grow` could extend the tables now."""
        num_blocks = min(len(table) + pool.num_free for pool, table in zip(self.pools, tables.blocks, strict=True))
        return num_blocks * self._block_size

    def grow(self, tables: BlockTables, length: int) -> bool:
        """Extend the tables to hold `length` positions. If too few blocks are free, change nothing and return False."""
        num_blocks = self._num_blocks_for(length)
        if min(map(len, tables.blocks)) >= num_blocks:
            return True
        missing = [max(0, num_blocks - len(table)) for table in tables.blocks]
        if not all(pool.has_room(num_new) for pool, num_new in zip(self.pools, missing, strict=True)):
            return False
        for pool, table, num_new in zip(self.pools, tables.blocks, missing, strict=True):
            table += pool.acquire(num_new)
        return True

    def cache(self, tables: BlockTables, tokens: list[int], keys: PrefixKeys, computed: range) -> None:
        """Offer the prefix cache each block that the newly computed positions have completed."""
        for index in range(computed.start // self._block_size, computed.stop // self._block_size):
            key = keys.of(tokens, index)
            for pool, table in zip(self.pools, tables.blocks, strict=True):
                pool.cache(table[index], key)

    def slide_windows(self, tables: BlockTables, position: int) -> None:
        """Release the blocks that no token from `position` on reads. Other holders, and the prefix cache, keep them."""
        for group, window in enumerate(self._windows):
            if window is None:
                continue
            first = self._first_visible_block(group, position)
            if first > tables.num_released[group]:
                self.pools[group].release(tables.blocks[group][tables.num_released[group] : first])
                tables.num_released[group] = first

    def release(self, tables: BlockTables) -> None:
        """Give back all the blocks. The last go first, since a cached block is useless without those before it."""
        for pool, table, num_released in zip(self.pools, tables.blocks, tables.num_released, strict=True):
            pool.release(reversed(table[num_released:]))

    def _first_visible_block(self, group: int, position: int) -> int:
        window = self._windows[group]
        if window is None:
            return 0
        return max(0, position - window + 1) // self._block_size

    def _num_blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)
