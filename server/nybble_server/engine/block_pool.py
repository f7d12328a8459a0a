"""Hands out pages of KV memory, and keeps computed ones for later sequences that begin alike."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PrefixKeys:
    """Names each whole block of one sequence by all the tokens up to its end.

    The hash is cryptographic, since a collision would answer one user from another's prompt.
    """

    def __init__(self, salt: str | None, block_size: int) -> None:
        self._block_size = block_size
        self._keys = [hashlib.sha256(ascii(salt).encode()).digest()]

    def of(self, tokens: Sequence[int], index: int) -> bytes:
        """`tokens` may only have grown since the last call."""
        while (known := len(self._keys) - 1) <= index:
            block = array("i", tokens[known * self._block_size : (known + 1) * self._block_size])
            self._keys.append(hashlib.sha256(self._keys[-1] + block.tobytes()).digest())
        return self._keys[index + 1]


class BlockPool:
    """A block is fresh, held by one or more tables, idle (held by none, but cached) or freed.

    Fresh blocks are taken as late as can be, because on a CPU they are not yet resident: after the freed
    ones, and after any idle ones beyond `num_kept`.
    """

    def __init__(self, num_blocks: int, block_size: int, num_kept: int) -> None:
        self._num_blocks, self._block_size, self._num_kept = num_blocks, block_size, num_kept
        self._num_holders: list[int] = []  # of each block that is not fresh
        self._freed: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._num_holders) - len(self._freed) - len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks, up to the first that is missing."""
        found = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            found.append(block)
        return found

    def grow(self, table: list[int], num_tokens: int, shared: Sequence[int] = ()) -> bool:
        """Extend `table` to hold `num_tokens`, first with `shared`, which `find` has just given.

        If too few blocks are free, change nothing and return False.
        """
        num_new = -(-num_tokens // self._block_size) - len(table) - len(shared)
        if num_new <= 0 and not shared:
            return True
        if num_new + sum(block in self._idle for block in shared) > self._num_blocks - self.num_used:
            return False
        for block in shared:
            self._idle.pop(block, None)
        for block in [*shared, *(self._take() for _ in range(num_new))]:
            self._num_holders[block] += 1
            table.append(block)
        return True

    def cache(self, block: int, key: bytes) -> None:
        """The block is whole and will not be written again. If a twin is cached already, that one stays."""
        if self._blocks.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, table: list[int]) -> None:
        """Empties `table`. Its last blocks go first, since a cached block is useless without those before it."""
        while table:
            block = table.pop()
            self._num_holders[block] -= 1
            if self._num_holders[block] == 0:
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._freed.append(block)

    def _take(self) -> int:
        if self._freed:
            return self._freed.pop()
        if len(self._idle) <= self._num_kept and len(self._num_holders) < self._num_blocks:
            self._num_holders.append(0)
            return len(self._num_holders) - 1
        block, _ = self._idle.popitem(last=False)
        del self._blocks[self._keys.pop(block)]
        return block
