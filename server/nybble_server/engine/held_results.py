"""Results that wait for the engine's own time, because their grammar takes long over each token."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from nybble_server.engine.plan import Result, Work
from nybble_server.engine.sequence import Sequence

_TIME_SLICE_S = 0.02  # between two steps


class HeldResult(NamedTuple):
    """A result that its sequence has not taken in. Until it has, the sequence counts as in flight."""

    sequence: Sequence
    work: Work
    result: Result


class HeldResults:
    """Hands results back for a slice of time after each step, to one request after another."""

    def __init__(self) -> None:
        self._by_group: dict[int, deque[HeldResult]] = {}  # in turn

    def __bool__(self) -> bool:
        return bool(self._by_group)

    def add(self, held: HeldResult) -> None:
        """Hold a result."""
        self._by_group.setdefault(held.sequence.group_id, deque()).append(held)

    def take(self) -> Iterator[HeldResult]:
        """Yield results until the caller has spent the slice on them, and at least one if there is any."""
        end_s = time.monotonic() + _TIME_SLICE_S
        while self._by_group:
            group_id = next(iter(self._by_group))
            results = self._by_group.pop(group_id)
            held = results.popleft()
            if results:
                self._by_group[group_id] = results
            yield held
            if time.monotonic() >= end_s:
                return
