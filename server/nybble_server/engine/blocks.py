"""Hands out pages of KV memory."""


class BlockPool:
    """Reuses freed blocks before fresh ones, so that on a CPU the fresh ones never become resident."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._num_blocks, self._block_size = num_blocks, block_size
        self._num_touched = 0
        self._freed: list[int] = []

    @property
    def num_used(self) -> int:
        return self._num_touched - len(self._freed)

    def grow(self, table: list[int], num_tokens: int) -> bool:
        """Extend `table` to hold `num_tokens`. If too few blocks are free, change nothing and return False."""
        num_needed = -(-num_tokens // self._block_size) - len(table)
        if num_needed > self._num_blocks - self.num_used:
            return False
        for _ in range(num_needed):
            if not self._freed:
                self._freed.append(self._num_touched)
                self._num_touched += 1
            table.append(self._freed.pop())
        return True

    def release(self, table: list[int]) -> None:
        """Empties `table`."""
        self._freed += reversed(table)  # so that the next taker gets them in their old order
        table.clear()
