"""Hands out blocks of KV memory, and keeps computed ones for later sequences that begin alike."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PrefixKeys:
    """The prefix cache's key for each whole block of one sequence: a hash of all the tokens up to its end.

    The hash is cryptographic, since a collision would answer one user from another's prompt.
    """

    def __init__(self, salt: str | None, block_size: int, adapter_key: str | None = None) -> None:
        """Only sequences with the same salt, and a LoRA adapter of the same content or none, have keys in common."""
        self._block_size = block_size
        self._root = hashlib.sha256(ascii((salt, adapter_key)).encode()).digest()
        self._keys: list[bytes] = []

    def of(self, tokens: Sequence[int], index: int) -> bytes:
        """The key of block `index`. `tokens` may only have grown since the last call."""
        while len(self._keys) <= index:
            start = len(self._keys) * self._block_size
            block = array("i", tokens[start : start + self._block_size])
            parent = self._keys[-1] if self._keys else self._root
            self._keys.append(hashlib.sha256(parent + block.tobytes()).digest())
        return self._keys[index]


class BlockPool:
    """The blocks of one cache group. Each is fresh, held by one or more tables, idle (only cached) or freed.

    Fresh blocks are taken as late as can be, because on a CPU they are not yet resident: after the freed
    ones, and after any idle ones beyond `num_kept`.
    """

    def __init__(self, num_blocks: int, num_kept: int) -> None:
        self.num_blocks = num_blocks
        self._num_kept = num_kept
        self._num_holders: list[int] = []  # of each block that is not fresh
        self._freed: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        """The blocks that some table holds."""
        return len(self._num_holders) - len(self._freed) - len(self._idle)

    @property
    def num_free(self) -> int:
        """The blocks that can be acquired, those that only the prefix cache keeps included."""
        return self.num_blocks - self.num_used

    def is_cached(self, key: bytes) -> bool:
        """Whether the prefix cache has a block under that key."""
        return key in self._block_by_key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks under `keys`, all of which are cached."""
        return [self._block_by_key[key] for key in keys]

    def has_room(self, num_new: int, shared: Sequence[int] = ()) -> bool:
        """Whether `acquire` can be called so."""
        num_woken = sum(block in self._idle for block in shared)
        return num_new + num_woken <= self.num_free

    def acquire(self, num_new: int, shared: Sequence[int] = ()) -> list[int]:
        """Hold the cached blocks `shared` and `num_new` empty ones, and return them in that order."""
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take_empty() for _ in range(num_new))]
        for block in blocks:
            self._num_holders[block] += 1
        return blocks

    def cache(self, block: int, key: bytes) -> None:
        """Record a block that is whole and will not be written again.

        It takes the place of an idle twin, which could be evicted before the blocks that follow this one.
        """
        twin = self._block_by_key.get(key)
        if twin is not None and twin in self._idle:
            self._evict(twin)
            self._freed.append(twin)
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """Let go of blocks. Those that are cached will be evicted in this order."""
        for block in blocks:
            self._num_holders[block] -= 1
            if self._num_holders[block] > 0:
                continue
            if block in self._key_by_block:
                self._idle[block] = None
            else:
                self._freed.append(block)

    def _take_empty(self) -> int:
        if self._freed:
            return self._freed.pop()
        if len(self._idle) <= self._num_kept and len(self._num_holders) < self.num_blocks:
            self._num_holders.append(0)
            return len(self._num_holders) - 1
        block = next(iter(self._idle))
        self._evict(block)
        return block

    def _evict(self, block: int) -> None:
        del self._idle[block]
        del self._block_by_key[self._key_by_block.pop(block)]
