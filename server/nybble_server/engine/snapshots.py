"""Hands out slots of recurrent state, and keeps some as snapshots for later sequences that begin alike."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Snapshot:
    """The recurrent state at the end of a block, in a slot that nothing writes again."""

    key: bytes  # that block's, so it stands for exactly the tokens that made the state
    slot: int
    num_accepted: int = 0  # of the draft tokens saved in the slot, those before the block's end
    is_ready: bool = False  # the step that writes it has come back
    is_provisional: bool = False  # taken in the middle of an answer, and wanted by no other sequence so far
    num_readers: int = 0  # sequences that have yet to go on from it


class SnapshotPool:
    """The slots of recurrent state. Each is fresh, a running sequence's own, a snapshot or freed.

    There is a slot for every sequence that may run and for `max_snapshots` more, so a sequence never lacks one.
    Fresh slots are taken last, because on a CPU they are not yet resident.
    """

    def __init__(self, max_snapshots: int) -> None:
        self.max_snapshots = max_snapshots
        self._num_touched = 0  # the slots from this one on are fresh
        self._freed: list[int] = []
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()  # the longest unused first

    @property
    def num_snapshots(self) -> int:
        return len(self._snapshots)

    @property
    def num_used(self) -> int:
        """The slots that running sequences hold, and the snapshots that they have yet to read."""
        num_idle = sum(snapshot.num_readers == 0 for snapshot in self._snapshots.values())
        return self._num_touched - len(self._freed) - num_idle

    def take_slot(self) -> int:
        """An empty slot, which the caller gives back through `free_slot` or `keep`."""
        if self._freed:
            return self._freed.pop()
        self._num_touched += 1
        return self._num_touched - 1

    def free_slot(self, slot: int) -> None:
        self._freed.append(slot)

    def is_ready(self, key: bytes) -> bool:
        """Whether a sequence can start from a snapshot under that key."""
        snapshot = self._snapshots.get(key)
        return snapshot is not None and snapshot.is_ready

    def use(self, key: bytes) -> Snapshot | None:
        """The snapshot under that key, if any. It becomes the last to be evicted."""
        snapshot = self._snapshots.get(key)
        if snapshot is not None:
            snapshot.is_provisional = False
            self._snapshots.move_to_end(key)
        return snapshot

    def keep(self, key: bytes, slot: int) -> Snapshot | None:
        """Make a snapshot of a sequence's own slot, evicting the longest unused if need be.

        None if there is one under that key already, or if all have readers. The slot then stays the sequence's.
        """
        if key in self._snapshots:
            return None
        if len(self._snapshots) >= self.max_snapshots:
            oldest = next((each for each in self._snapshots.values() if each.num_readers == 0), None)
            if oldest is None:
                return None
            self.drop(oldest)
        self._snapshots[key] = Snapshot(key, slot)
        return self._snapshots[key]

    def drop(self, snapshot: Snapshot) -> None:
        """Free the slot of a snapshot that has no readers, unless it has been evicted already."""
        assert snapshot.num_readers == 0
        if self._snapshots.get(snapshot.key) is snapshot:
            del self._snapshots[snapshot.key]
            self.free_slot(snapshot.slot)
