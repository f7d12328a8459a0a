"""Decides whose turn it is, so that a request gains nothing over the others by having many sequences.

A group is the sequences of one caller's request: its samples and its prompts. Groups with nothing running go first,
by priority and then in turn. The others go by priority, and then the one with the fewest running.
"""

import bisect
import heapq
import itertools
from dataclasses import dataclass, field
from operator import attrgetter

from nybble_server.engine.sequence import Sequence

_ORDER = attrgetter("order")
_RANK = attrgetter("rank")


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """The sequences of one request that wait or run."""

    priority: int
    turn: int  # it goes to the back of the queue each time that one of its sequences starts
    waiting: list[Sequence] = field(default_factory=list)  # in order
    running: list[Sequence] = field(default_factory=list)  # the latest to start is last
    num_waiting_tokens: int = 0

    @property
    def rank(self) -> tuple[bool, int, int, int]:
        """Its place in the queue. The least goes first."""
        return bool(self.running), self.priority, len(self.running), self.turn

    @property
    def num_uncomputed_tokens(self) -> int:
        """What is left of all its prompts."""
        begun = [sequence for sequence in self.running if sequence.needs_prefill]
        return self.num_waiting_tokens + sum(len(sequence.tokens) - sequence.num_computed for sequence in begun)


class FairQueue:
    """Keeps sequences by group, and says which starts next and which gives way."""

    def __init__(self) -> None:
        self._groups: dict[int, SequenceGroup] = {}
        self._turns = itertools.count()
        self.num_waiting = 0

    def group_of(self, sequence: Sequence) -> SequenceGroup:
        """The group of a sequence that waits or runs."""
        return self._groups[sequence.group_id]

    def add(self, sequence: Sequence) -> None:
        """Let a new sequence wait."""
        if sequence.group_id not in self._groups:
            self._groups[sequence.group_id] = SequenceGroup(sequence.request.priority, next(self._turns))
        self._wait(sequence)

    def start(self, sequence: Sequence) -> None:
        """Note that a waiting sequence now runs."""
        group = self.group_of(sequence)
        self._stop_waiting(sequence)
        group.running.append(sequence)
        if group.waiting:
            group.turn = next(self._turns)

    def preempt(self, sequence: Sequence) -> None:
        """Note that a running sequence waits again."""
        self.group_of(sequence).running.remove(sequence)
        self._wait(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, whether it waits or runs."""
        group = self.group_of(sequence)
        if sequence in group.running:
            group.running.remove(sequence)
        else:
            self._stop_waiting(sequence)
        if not group.waiting and not group.running:
            del self._groups[sequence.group_id]

    def first_groups(self, count: int) -> list[SequenceGroup]:
        """The first of the groups that have a sequence waiting, in order."""
        return heapq.nsmallest(count, [group for group in self._groups.values() if group.waiting], key=_RANK)

    def donor_for(self, group: SequenceGroup) -> SequenceGroup | None:
        """The group that owes this one a place: the largest that would still have as many running.

        Priority protects a group only from one that has something running.
        """
        donors = [other for other in self._groups.values() if len(other.running) >= len(group.running) + 2]
        if group.running:
            donors = [other for other in donors if other.priority >= group.priority]
        return max(donors, key=lambda other: len(other.running), default=None)

    def last_running(self) -> Sequence:
        """The sequence to preempt when blocks run out. A request's only running one comes after every other."""
        groups = [group for group in self._groups.values() if group.running]
        return max(max(groups, key=_rank_for_preemption).running, key=_ORDER)

    def _wait(self, sequence: Sequence) -> None:
        group = self.group_of(sequence)
        bisect.insort(group.waiting, sequence, key=_ORDER)
        group.num_waiting_tokens += len(sequence.tokens)
        self.num_waiting += 1

    def _stop_waiting(self, sequence: Sequence) -> None:
        group = self.group_of(sequence)
        del group.waiting[bisect.bisect_left(group.waiting, sequence.order, key=_ORDER)]
        group.num_waiting_tokens -= len(sequence.tokens)
        self.num_waiting -= 1


def _rank_for_preemption(group: SequenceGroup) -> tuple[bool, int, int, tuple[int, int]]:
    return len(group.running) > 1, group.priority, len(group.running), group.running[0].order
