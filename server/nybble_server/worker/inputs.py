"""Writes a plan into the fixed index buffers that a captured step reads."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK, Batch, BatchSize
from nybble_kernels.packing import ceil_div
from nybble_server.engine.plan import Limits, Plan


class Inputs:
    """All fields share one buffer, block tables last, so that a step needs a single short upload."""

    def __init__(self, limits: Limits, device: torch.device, hidden: Tensor | None) -> None:
        self._table_width = ceil_div(limits.max_model_len, KV_BLOCK)
        sizes = [limits.max_tokens_per_step] * 3 + [limits.max_num_seqs + 1, limits.max_logits_per_step]
        self._tables_start = sum(sizes)
        sizes.append(limits.max_num_seqs * self._table_width)
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        *self._fields, tables = (part.numpy() for part in self._host.split(sizes))
        self._tables = tables.reshape(-1, self._table_width)

        token_ids, positions, slots, seq_starts, logit_rows, block_tables = self._device.split(sizes)
        self.buffers = Batch(
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            seq_starts=seq_starts,
            logit_rows=logit_rows,
            hidden=hidden,
            block_tables=block_tables.view(-1, self._table_width),
        )

    def write(self, plan: Plan) -> BatchSize:
        starts = [0, *accumulate(len(work.token_ids) for work in plan)]
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_rows: list[int] = []
        for work, table, end_row in zip(plan, self._tables, starts[1:], strict=False):
            span = range(work.start, work.end)
            token_ids += work.token_ids
            positions += span
            slots += [work.blocks[p // KV_BLOCK] * KV_BLOCK + p % KV_BLOCK for p in span]
            logit_rows += range(end_row - work.num_logits, end_row)
            table[: len(work.blocks)] = work.blocks
        for field, values in zip(self._fields, (token_ids, positions, slots, starts, logit_rows), strict=True):
            field[: len(values)] = np.array(values, dtype=np.int32)
        if self._device is not self._host:
            used = self._tables_start + len(plan) * self._table_width
            # Blocking: a step that draws nothing returns at once, and the next would overwrite a pending copy.
            self._device[:used].copy_(self._host[:used])
        return BatchSize(num_tokens=starts[-1], num_seqs=len(plan), num_logits=len(logit_rows))
