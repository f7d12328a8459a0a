"""Bounds the memory that requests hold in the HTTP process."""

from collections.abc import Callable
from operator import attrgetter


class MemoryBudget:
    """A number of bytes to share. When claims pass it, the largest is evicted, so that small ones always get in."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._claims: dict[Claim, None] = {}  # the oldest first

    def claim(self, on_evicted: Callable[[], object]) -> "Claim":
        """An empty claim. `on_evicted` must make its holder let go of the memory."""
        claim = Claim(self, on_evicted)
        self._claims[claim] = None
        return claim

    def resize(self, claim: "Claim", nbytes: int) -> None:
        """Set the size of a claim, unless it has ended. This may evict any claim, that one too."""
        if claim not in self._claims:
            return
        self.used_bytes += nbytes - claim.nbytes
        claim.nbytes = nbytes
        while self.used_bytes > self.limit_bytes:
            largest = max(reversed(self._claims), key=attrgetter("nbytes"))  # of equals, the newest
            on_evicted = largest.on_evicted
            self.release(largest)
            on_evicted()

    def release(self, claim: "Claim") -> None:
        """End a claim, if it has not ended."""
        self.used_bytes -= claim.nbytes
        claim.nbytes = 0
        self._claims.pop(claim, None)
        claim.on_evicted = _do_nothing  # or a cycle would keep its holder's memory until the next collection


class Claim:
    """One holder's part of a `MemoryBudget`."""

    def __init__(self, budget: MemoryBudget, on_evicted: Callable[[], object]) -> None:
        self._budget = budget
        self.on_evicted = on_evicted
        self.nbytes = 0

    def resize(self, nbytes: int) -> None:
        """Say how much is held now."""
        self._budget.resize(self, nbytes)

    def release(self) -> None:
        """Say that nothing is held any longer."""
        self._budget.release(self)


def _do_nothing() -> None:
    pass
