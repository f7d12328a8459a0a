"""Reading a `StateTable` inside a kernel."""

# A kernel takes the table's five tensors as arguments, under the names in TABLE_POINTERS, and bundles them in a tuple.
# It may read them before `wait_for_inputs`: a step's table is written before any kernel that makes its activations.
#
# The rows of padding belong to no entry, so the recurrent ops may leave them unwritten. No later op mixes rows.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.batch import NO_SLOT, Batch

TABLE_POINTERS = ["starts_ptr", "sources_ptr", "slots_ptr", "accepted_ptr", "drafts_ptr"]

_NO_SLOT = tl.constexpr(NO_SLOT)


def table_arguments(batch: Batch) -> tuple[Tensor, ...]:
    """The batch's table, in the order of TABLE_POINTERS."""
    table = batch.states
    assert table is not None
    return table.starts, table.sources, table.slots, table.num_accepted, table.num_drafts


def only_decodes(batch: Batch) -> bool:
    """Whether every entry is one token and its drafts."""
    return batch.size.num_tokens == batch.size.num_seqs


@triton.jit
def read_rows(table, entry):
    """The first row of an entry, or of several, and its numbers of known rows and of drafts. Padding has none."""
    starts_ptr, _, slots_ptr, _, drafts_ptr = table
    is_real = tl.load(slots_ptr + entry) != _NO_SLOT
    start = tl.load(starts_ptr + entry)
    num_drafts = tl.where(is_real, tl.load(drafts_ptr + entry), 0)
    num_known = tl.where(is_real, tl.load(starts_ptr + entry + 1) - start - num_drafts, 0)
    return start.to(tl.int64), num_known, num_drafts


@triton.jit
def read_slots(table, entry):
    """The slot that an entry reads, which is negative if it reads none; its accepted drafts; the slot it writes."""
    _, sources_ptr, slots_ptr, accepted_ptr, _ = table
    slot = tl.load(slots_ptr + entry)
    source = tl.where(slot != _NO_SLOT, tl.load(sources_ptr + entry), _NO_SLOT)
    num_accepted = tl.where(source != _NO_SLOT, tl.load(accepted_ptr + entry), 0)
    return source.to(tl.int64), num_accepted, slot.to(tl.int64)
