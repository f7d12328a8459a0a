"""The index tensors that describe one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

KV_BLOCK = 16  # positions in one page of KV memory
NO_SLOT = -1  # in a `StateTable`


class BatchSize(NamedTuple):
    """How much of a batch's buffers one step uses."""

    num_tokens: int
    num_seqs: int
    num_logits: int


@dataclass(frozen=True, slots=True, kw_only=True)
class PageTable:
    """Where a batch's keys and values lie in the pages of one cache group.

    Position p of sequence s is cached at offset p % KV_BLOCK of block block_tables[s, p // KV_BLOCK].
    Two kinds of entry are stale, and their pages may hold anything: those past a sequence's end and,
    under a sliding window, those of pages wholly before the window of the sequence's first new token.
    """

    slots: Tensor  # [num_tokens]; block * KV_BLOCK + offset
    block_tables: Tensor  # [num_seqs, max_blocks], with any row stride

    def first(self, size: BatchSize) -> "PageTable":
        """Views of the part of these buffers that a step of `size` uses."""
        return PageTable(slots=self.slots[: size.num_tokens], block_tables=self.block_tables[: size.num_seqs])


@dataclass(frozen=True, slots=True, kw_only=True)
class StateTable:
    """Where a batch's recurrent states lie. A slot holds one sequence's state, and has one index in all layers.

    Entry e covers rows starts[e] to starts[e + 1], the last num_drafts[e] of which are draft tokens. An op:

    1. reads slot sources[e], and advances it by the first num_accepted[e] of the drafts saved there.
       If the source is NO_SLOT, it reads nothing and starts from zeros.
    2. computes the outputs of all the rows, in order.
    3. writes to slots[e] the state before the first draft row, and the draft rows' inputs.

    So a rejected draft needs no undoing. A source is either the entry's own slot or one that the step does not write,
    which several entries may read. That is how snapshots are taken and restored, with no copy.

    An entry whose slot is NO_SLOT is padding, and its other fields may hold anything. Padding comes last.
    `starts` equals the batch's `seq_starts`, unless the back end has draft tokens laid out as sequences.
    """

    starts: Tensor  # [num_seqs + 1]
    sources: Tensor  # [num_seqs]
    slots: Tensor  # [num_seqs]
    num_accepted: Tensor  # [num_seqs]
    num_drafts: Tensor  # [num_seqs]; less than the entry's rows

    def first(self, size: BatchSize) -> "StateTable":
        """Views of the part of these buffers that a step of `size` uses."""
        return StateTable(
            starts=self.starts[: size.num_seqs + 1],
            sources=self.sources[: size.num_seqs],
            slots=self.slots[: size.num_seqs],
            num_accepted=self.num_accepted[: size.num_seqs],
            num_drafts=self.num_drafts[: size.num_seqs],
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """New tokens of several sequences, laid end to end. Indices are int32, and all is on the back end's device.

    Sequence s owns rows seq_starts[s] to seq_starts[s + 1] (at least one), at consecutive positions.
    """

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    seq_starts: Tensor  # [num_seqs + 1]
    page_tables: tuple[PageTable, ...]  # one for each cache group
    logit_rows: Tensor  # [num_logits]; the rows whose logits are wanted
    hidden: Tensor | None = None  # [num_tokens, width] activations from the pipeline stage before, if any
    states: StateTable | None = None  # a model with recurrent state needs it

    @property
    def size(self) -> BatchSize:
        """The size of a step that uses all of these tensors."""
        return BatchSize(
            num_tokens=len(self.token_ids), num_seqs=len(self.seq_starts) - 1, num_logits=len(self.logit_rows)
        )

    def first(self, size: BatchSize) -> "Batch":
        """Views of the part of these buffers that a step of `size` uses."""
        return Batch(
            token_ids=self.token_ids[: size.num_tokens],
            positions=self.positions[: size.num_tokens],
            seq_starts=self.seq_starts[: size.num_seqs + 1],
            page_tables=tuple(table.first(size) for table in self.page_tables),
            logit_rows=self.logit_rows[: size.num_logits],
            hidden=None if self.hidden is None else self.hidden[: size.num_tokens],
            states=None if self.states is None else self.states.first(size),
        )


def make_batch(
    spans: Sequence[range],
    tables: Sequence[list[int]],
    token_ids: list[int] | None = None,
    device: torch.device | str = "cpu",
    *,
    num_groups: int = 1,
) -> Batch:
    """A batch that computes positions `spans[s]` of sequence s, with logits for all of them.

    `tables[s]` lists the blocks of sequence s, which are the same in every cache group. Its recurrent state is
    in slot s, and is fresh if its span starts at 0.
    """

    def indices(values: Sequence[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    positions: list[int] = []
    slots: list[int] = []
    for span, table in zip(spans, tables, strict=True):
        positions += span
        slots += [table[position // KV_BLOCK] * KV_BLOCK + position % KV_BLOCK for position in span]
    max_blocks = max(len(table) for table in tables)
    padded_tables = [table + [0] * (max_blocks - len(table)) for table in tables]
    page_table = PageTable(slots=indices(slots), block_tables=indices(padded_tables))
    seq_starts = indices([0, *accumulate(len(span) for span in spans)])
    states = StateTable(
        starts=seq_starts,
        sources=indices([seq if span.start else NO_SLOT for seq, span in enumerate(spans)]),
        slots=indices(range(len(spans))),
        num_accepted=indices([0] * len(spans)),
        num_drafts=indices([0] * len(spans)),
    )
    return Batch(
        token_ids=indices(token_ids or [0] * len(positions)),
        positions=indices(positions),
        seq_starts=seq_starts,
        page_tables=(page_table,) * num_groups,
        logit_rows=indices(range(len(positions))),
        states=states,
    )
