"""Writes a plan into the fixed index buffers that a captured step reads."""

from array import array

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK, NO_SLOT, Batch, BatchSize, PageTable, StateTable
from nybble_kernels.packing import ceil_div
from nybble_server.engine.plan import Limits, Plan, StateSlots


class InputBuffers:
    """The `Batch` of a captured step. All fields share one buffer, so that a step needs a single short upload:

    token_ids | positions | seq_starts | logit_rows | slots of each group | states | block tables [seq, group, block]
    """

    def __init__(self, limits: Limits, device: torch.device, hidden: Tensor | None, *, split_drafts: bool) -> None:
        """With `split_drafts`, each token of a draft is laid out as a sequence of its own on the same blocks.

        A step that only decodes then keeps the shape that a CUDA graph holds, and the same sums. It needs an
        attention that stores all of a step's keys and values before it reads any.
        """
        self._split_drafts = split_drafts
        self._num_groups = len(limits.pools)
        self._table_width = ceil_div(limits.max_model_len, KV_BLOCK)
        max_tokens = limits.max_tokens_per_step
        max_seqs = limits.max_num_seqs
        if split_drafts:
            max_seqs = max(max_seqs, limits.max_logits_per_step)

        sizes = [max_tokens, max_tokens, max_seqs + 1, limits.max_logits_per_step, *[max_tokens] * self._num_groups]
        self._states = limits.states
        if self._states is not None:
            sizes += [max_seqs + 1, *[max_seqs] * 4]
        self._tables_start = sum(sizes)
        sizes.append(max_seqs * self._num_groups * self._table_width)
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        # Written through memoryviews and not numpy, whose calls would be much of a small model's time between steps.
        *self._fields, self._tables = (part.numpy().data for part in self._host.split(sizes))

        token_ids, positions, seq_starts, logit_rows, *others, tables = self._device.split(sizes)
        slots = others[: self._num_groups]
        states = None
        if self._states is not None:
            starts, sources, state_slots, num_accepted, num_drafts = others[self._num_groups :]
            states = StateTable(
                starts=starts, sources=sources, slots=state_slots, num_accepted=num_accepted, num_drafts=num_drafts
            )
        tables = tables.view(max_seqs, self._num_groups, self._table_width)
        self.buffers = Batch(
            token_ids=token_ids,
            positions=positions,
            seq_starts=seq_starts,
            logit_rows=logit_rows,
            hidden=hidden,
            page_tables=tuple(PageTable(slots=own, block_tables=tables[:, group]) for group, own in enumerate(slots)),
            states=states,
        )

    def write(self, plan: Plan) -> BatchSize:
        """Fill the buffers for a step, and return how much of them it uses."""
        splits_drafts = self._split_drafts and all(len(work.token_ids) == work.num_draws for work in plan)
        fields = [array("i") for _ in range(4 + self._num_groups)]
        token_ids, positions, seq_starts, logit_rows, *slots = fields
        seq_starts.append(0)
        for work in plan:
            first_seq = len(seq_starts) - 1
            first_row = len(token_ids)
            end_row = first_row + len(work.token_ids)
            span = range(work.start, work.end)
            token_ids.extend(work.token_ids)
            positions.extend(span)
            logit_rows.extend(range(end_row - work.num_logits, end_row))
            if splits_drafts:
                seq_starts.extend(range(first_row + 1, end_row))
            seq_starts.append(end_row)

            for group, table in enumerate(work.block_tables):
                slots[group].extend([table[p // KV_BLOCK] * KV_BLOCK + p % KV_BLOCK for p in span])
                blocks = array("i", table)
                for seq in range(first_seq, len(seq_starts) - 1):
                    start = (seq * self._num_groups + group) * self._table_width
                    self._tables[start : start + len(blocks)] = blocks

        num_seqs = len(seq_starts) - 1
        if self._states is not None:
            fields += _state_fields(plan, num_seqs, self._states)
        for field, values in zip(self._fields, fields, strict=True):
            field[: len(values)] = values
        if self._device is not self._host:
            used = self._tables_start + num_seqs * self._num_groups * self._table_width
            # Blocking: a step that draws nothing returns at once, and the next would overwrite a pending copy.
            self._device[:used].copy_(self._host[:used])
        return BatchSize(num_tokens=len(token_ids), num_seqs=num_seqs, num_logits=len(logit_rows))


def _state_fields(plan: Plan, num_seqs: int, room: StateSlots) -> "list[array[int]]":
    """The fields of a `StateTable`. A work has one entry, even if its draft is laid out as several sequences."""
    starts, sources, slots, num_accepted, num_drafts = (array("i") for _ in range(5))
    starts.append(0)
    for work in plan:
        move = work.state
        assert move is not None and move.slot < room.num_slots and work.num_draft <= room.max_drafts
        starts.append(starts[-1] + len(work.token_ids))
        sources.append(NO_SLOT if move.source is None else move.source)
        slots.append(move.slot)
        num_accepted.append(move.num_accepted)
        num_drafts.append(work.num_draft)
    num_padding = num_seqs - len(plan)
    starts.extend([starts[-1]] * num_padding)
    slots.extend([NO_SLOT] * num_padding)
    return [starts, sources, slots, num_accepted, num_drafts]
