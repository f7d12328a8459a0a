"""Shares out the workers' few slots for LoRA adapters.

A sequence with an adapter is parked until a slot holds that adapter, and then keeps the slot until it ends. Only then
does it join the scheduler's queue, so it holds up no one who could run. While an adapter waits, the least used slot
takes no later sequences, and so comes free.
"""

from dataclasses import dataclass
from operator import attrgetter

from nybble_server.engine.sequence import Sequence


@dataclass(slots=True, eq=False)
class _Slot:
    number: int  # from 1
    key: str | None = None  # of the adapter that it holds, or held last
    num_users: int = 0
    last_use: int = 0


class AdapterSlots:
    """Decides which adapter is in which slot. Each work names both, and a worker copies one in if it differs."""

    def __init__(self, num_slots: int) -> None:
        self._slots = [_Slot(number) for number in range(1, num_slots + 1)]
        self._parked: set[Sequence] = set()
        self._num_uses = 0
        self._has_changed = False

    def park(self, sequence: Sequence) -> None:
        """Let a sequence with an adapter wait for `activate`."""
        assert self._slots and sequence.adapter_key is not None
        self._parked.add(sequence)
        self._has_changed = True

    def remove(self, sequence: Sequence) -> bool:
        """Forget any sequence that has ended. Returns whether it was still parked."""
        if sequence.adapter_key is None:
            return False
        self._has_changed = True
        if sequence.adapter_slot:
            self._slots[sequence.adapter_slot - 1].num_users -= 1
            return False
        self._parked.remove(sequence)
        return True

    def activate(self) -> list[Sequence]:
        """Give slots to those of the parked sequences that can have one, and return them in order."""
        if not self._has_changed:
            return []
        self._has_changed = False
        activated = []
        unplaced: set[str | None] = set()  # the keys that wait for a slot
        draining: set[_Slot] = set()
        refilled: set[_Slot] = set()  # which take all that have waited, or alternating requests would run one by one
        by_key = {slot.key: slot for slot in self._slots}
        for sequence in sorted(self._parked, key=attrgetter("order")):
            key = sequence.adapter_key
            if key in unplaced:
                continue
            slot = by_key.get(key)
            if slot is None:
                candidates = [other for other in self._slots if other not in draining]
                slot = min(candidates, key=attrgetter("num_users", "last_use"), default=None)
                if slot is None or slot.num_users:
                    unplaced.add(key)
                    draining |= {slot} if slot else set()
                    continue
                by_key.pop(slot.key, None)
                by_key[key] = slot
                slot.key = key
            if not slot.num_users:
                refilled.add(slot)
            if slot in refilled or slot not in draining:
                self._join(sequence, slot)
                activated.append(sequence)
        return activated

    def _join(self, sequence: Sequence, slot: _Slot) -> None:
        self._parked.remove(sequence)
        sequence.adapter_slot = slot.number
        slot.num_users += 1
        self._num_uses += 1
        slot.last_use = self._num_uses
