"""Shares the memory beside the weights between the KV cache and the slots of recurrent state."""

from typing import NamedTuple

from nybble_model.planning.kv_cache import KVBudget

# What one conversation needs: after the system prompt, before a run of tool calls, and before and after the answer.
FEWEST_SNAPSHOTS = 4
# By default:
_MOST_SNAPSHOTS = 256
_MOST_SNAPSHOTS_PER_SEQ = 16
_CPU_SNAPSHOT_BYTES = 2_000_000_000  # since a CPU's memory is not the server's alone


class SlotCounts(NamedTuple):
    """The slots for running sequences, and for the prefix cache."""

    num_running: int
    num_snapshots: int


def count_slots(
    kv: KVBudget, max_model_len: int | None, longest: int, max_num_seqs: int, num_snapshots: int | None, *, on_gpu: bool
) -> SlotCounts:
    """The slots that a server takes. With no `max_model_len`, the context is what they leave, up to `longest`.

    If a full batch of full contexts fits, every sequence has a slot. Otherwise slots get at most half of the room.
    `num_snapshots` is by default what is then left, or else a third of the slots, but within a quarter of the room.
    """
    num_in_room = kv.slots_beside([0] * len(kv.groups))
    num_available = kv.slots_beside(kv.blocks_for(max_model_len or longest, max_num_seqs))
    num_spare = num_available - max_num_seqs
    if num_spare < (FEWEST_SNAPSHOTS if num_snapshots is None else num_snapshots):
        num_beside_context = kv.slots_beside(kv.blocks_for(max_model_len or 1))
        num_available = max(1, num_available, min(num_beside_context, num_in_room // 2))
        num_spare = max(num_available - max_num_seqs, num_available // 3)
    if num_snapshots is None:
        most = min(_MOST_SNAPSHOTS, _MOST_SNAPSHOTS_PER_SEQ * max_num_seqs, num_in_room // 4)
        if not on_gpu:  # its ranks share one machine's memory
            most = min(most, _CPU_SNAPSHOT_BYTES // sum(kv.slot_bytes))
        num_snapshots = min(num_spare, max(most, FEWEST_SNAPSHOTS))
    return SlotCounts(max(1, min(max_num_seqs, num_available - num_snapshots)), num_snapshots)
