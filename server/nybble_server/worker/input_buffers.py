"""Writes a plan into the fixed index buffers that a captured step reads."""

from array import array

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK, Batch, BatchSize, PageTable
from nybble_kernels.packing import ceil_div
from nybble_server.engine.plan import Limits, Plan


class InputBuffers:
    """All fields share one buffer, block tables last, so that a step needs a single short upload."""

    def __init__(self, limits: Limits, device: torch.device, hidden: Tensor | None, *, split_drafts: bool) -> None:
        """With `split_drafts`, each token of a draft is laid out as a sequence of its own on the same blocks.

        A step that only decodes then keeps the shape that a CUDA graph holds, and the same sums. It needs an
        attention that stores all of a step's keys and values before it reads any.
        """
        self._split_drafts = split_drafts
        max_seqs = max(limits.max_num_seqs, limits.max_logits_per_step * split_drafts)
        self._table_width = ceil_div(limits.max_model_len, KV_BLOCK)
        sizes = [limits.max_tokens_per_step] * 3 + [max_seqs + 1, limits.max_logits_per_step]
        self._tables_start = sum(sizes)
        sizes.append(max_seqs * self._table_width)
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        *self._fields, self._tables = (part.numpy().data for part in self._host.split(sizes))

        token_ids, positions, slots, seq_starts, logit_rows, block_tables = self._device.split(sizes)
        self.buffers = Batch(
            token_ids=token_ids,
            positions=positions,
            seq_starts=seq_starts,
            logit_rows=logit_rows,
            hidden=hidden,
            page_tables=(PageTable(slots=slots, block_tables=block_tables.view(-1, self._table_width)),),
        )

    def write(self, plan: Plan) -> BatchSize:
        """Through memoryviews and not numpy, whose calls would be much of a small model's time between steps."""
        split = self._split_drafts and all(len(work.token_ids) == work.num_draws for work in plan)
        token_ids, positions, slots, starts, logit_rows = fields = [array("i") for _ in self._fields]
        starts.append(0)
        for work in plan:
            span, blocks, first = range(work.start, work.end), array("i", work.blocks), len(token_ids)
            token_ids.extend(work.token_ids)
            positions.extend(span)
            slots.extend([blocks[p // KV_BLOCK] * KV_BLOCK + p % KV_BLOCK for p in span])
            logit_rows.extend(range(len(token_ids) - work.num_logits, len(token_ids)))
            for end in range(first + 1, len(token_ids) + 1) if split else (len(token_ids),):
                table = (len(starts) - 1) * self._table_width
                self._tables[table : table + len(blocks)] = blocks
                starts.append(end)
        for field, values in zip(self._fields, fields, strict=True):
            field[: len(values)] = values
        if self._device is not self._host:
            used = self._tables_start + (len(starts) - 1) * self._table_width
            # Blocking: a step that draws nothing returns at once, and the next would overwrite a pending copy.
            self._device[:used].copy_(self._host[:used])
        return BatchSize(num_tokens=len(token_ids), num_seqs=len(starts) - 1, num_logits=len(logit_rows))
