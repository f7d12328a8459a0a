"""Keeps each sequence's recurrent state, and decides where snapshots of it are taken.

A step reads a state from one slot and may write it to another, so no state is ever copied. To take a snapshot, a
sequence leaves its slot to the prefix cache and goes on in a new one. To restore one, its first step reads it:

    step      1       2       3       4               another sequence
    reads     zeros   slot 0  slot 0  slot 1          slot 0
    writes    slot 0  slot 0  slot 1  slot 1          slot 2
                            ^ slot 0 is a snapshot from here on

Snapshots lie at the ends of blocks, since the KV cache must have all the positions before one. In a prompt, a chunk
ends at each place that is to have one. An answer's end is not known beforehand, so one snapshot follows the answer
from block to block.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from nybble_server.engine.block_pool import PrefixKeys
from nybble_server.engine.plan import StateMove, Work
from nybble_server.engine.snapshots import Snapshot, SnapshotPool


class _Step(NamedTuple):
    """The snapshots that a work in flight reads and writes."""

    read: Snapshot | None
    written: Snapshot | None


@dataclass(slots=True, eq=False)
class SequenceState:
    """Where a running sequence's state is: in its own `slot`, else in the snapshot `source`, else it is zeros."""

    marks: list[bytes]  # the keys of the snapshots that it wants kept, the most valuable first
    stops: dict[int, bytes]  # by position, the keys of those that it has yet to make
    slot: int | None = None
    source: Snapshot | None = None
    num_accepted: int = 0  # of the draft tokens saved there
    answer: Snapshot | None = None  # the one that follows its answer
    in_flight: deque[_Step] = field(default_factory=deque)
    is_lost: bool = False  # a step that failed may have advanced some layers and not others


class RecurrentStateManager:
    """Gives running sequences their slots, and the prefix cache its snapshots."""

    def __init__(self, max_snapshots: int, block_size: int) -> None:
        self.pool = SnapshotPool(max_snapshots)
        self._block_size = block_size
        self._running: set[SequenceState] = set()

    def is_promised(self, tokens: list[int], keys: PrefixKeys, cached_length: int) -> bool:
        """Whether a running sequence is about to take a snapshot from which these tokens could start later."""
        for state in self._running:
            for position, key in state.stops.items():
                if cached_length < position < len(tokens) and self._key(tokens, keys, position) == key:
                    return True
        return False

    def start(self, tokens: list[int], keys: PrefixKeys, cached_length: int, marks: Iterable[int]) -> SequenceState:
        """The state of a sequence that starts at `cached_length`, which is 0 or has a snapshot that is ready.

        It is to have a snapshot at each of `marks`, rounded down to a block. The most valuable comes first.
        """
        positions = [mark - mark % self._block_size for mark in marks] if self.pool.max_snapshots else []
        usable = [position for position in positions if 0 < position < len(tokens)]
        marked = {position: self._key(tokens, keys, position) for position in usable}
        stops = {position: key for position, key in marked.items() if position > cached_length}
        state = SequenceState(marks=list(marked.values()), stops=stops)
        if cached_length:
            snapshot = self.pool.use(self._key(tokens, keys, cached_length))
            assert snapshot is not None and snapshot.is_ready
            snapshot.num_readers += 1
            state.source = snapshot
            state.num_accepted = snapshot.num_accepted
        self._use_marks(state)
        self._running.add(state)
        return state

    def move(self, state: SequenceState, work: Work) -> StateMove:
        """The slots of a work that has just been planned."""
        read = state.source
        source = state.slot if read is None else read.slot
        if state.slot is None:
            state.slot = self.pool.take_slot()
        move = StateMove(source, state.slot, state.num_accepted)
        state.source = None
        state.num_accepted = 0
        written = self._leave_slot(state, state.stops[work.end]) if work.end in state.stops else None
        state.in_flight.append(_Step(read, written))
        return move

    def finish(self, state: SequenceState, work: Work, tokens: list[int], keys: PrefixKeys, computed_end: int) -> None:
        """Take in the sequence's oldest work in flight, whose tokens count up to `computed_end`."""
        read, written = state.in_flight.popleft()
        if read is not None:
            read.num_readers -= 1
        if written is not None:
            written.is_ready = True
        state.stops.pop(work.end, None)
        if not work.num_draws:
            return
        # The slot has the state before the drafts, and their inputs. So it can stand for any position among them.
        drafts_start = work.end - work.num_draft
        state.num_accepted = computed_end - drafts_start
        block_end = computed_end - computed_end % self._block_size
        if block_end >= drafts_start and self.pool.max_snapshots:
            self._follow_answer(state, self._key(tokens, keys, block_end), block_end - drafts_start)

    def release(self, state: SequenceState) -> None:
        """Give back what a sequence holds. Snapshots that works in flight were to write are dropped."""
        self._running.remove(state)
        if state.slot is not None:
            self.pool.free_slot(state.slot)
        for snapshot in (state.source, *(step.read for step in state.in_flight)):
            if snapshot is not None:
                snapshot.num_readers -= 1
        for step in state.in_flight:
            if step.written is not None:
                self.pool.drop(step.written)

    def _follow_answer(self, state: SequenceState, key: bytes, num_accepted: int) -> None:
        """Move the answer's snapshot on. Answers get half of the budget, or a full batch would evict every prompt's."""
        if state.answer is None:
            num_followed = sum(other.answer is not None for other in self._running)
            if 2 * num_followed >= self.pool.max_snapshots:
                return
        elif state.answer.is_provisional:
            self.pool.drop(state.answer)
        state.answer = self._leave_slot(state, key)
        if state.answer is not None:
            state.answer.num_accepted = num_accepted
            state.answer.is_ready = True
            state.answer.is_provisional = True

    def _leave_slot(self, state: SequenceState, key: bytes) -> Snapshot | None:
        """Make the sequence's slot a snapshot, which its next work reads. None if the pool does not take it."""
        assert state.slot is not None
        self._use_marks(state)  # so that it evicts its own last
        snapshot = self.pool.keep(key, state.slot)
        if snapshot is not None:
            snapshot.num_readers += 1
            state.source = snapshot
            state.slot = None
        return snapshot

    def _use_marks(self, state: SequenceState) -> None:
        """The most valuable is used last, and so kept longest."""
        for key in reversed(state.marks):
            self.pool.use(key)

    def _key(self, tokens: list[int], keys: PrefixKeys, block_end: int) -> bytes:
        return keys.of(tokens, block_end // self._block_size - 1)
