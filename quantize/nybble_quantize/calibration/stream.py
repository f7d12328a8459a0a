"""Windows of text on their way through the model, one block at a time."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.batch import KV_BLOCK, Batch, make_batch
from nybble_kernels.packing import ceil_div, row_chunks
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.lazy import fold
from nybble_model.nn.decoder import Block
from nybble_model.nn.layers import Positions
from nybble_quantize.calibration.rotation import transform_inputs

_BATCH_TOKENS = 2048  # enough to hide the cost of dequantizing a weight


class StreamOps(ReferenceBackend):
    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        return transform_inputs(x, transform) if transform.gather is None else super().prepare(x, transform)


class Stream:
    """Holds the hidden states in host memory. Only one batch of them is on the device at a time."""

    def __init__(self, windows: list[list[int]], checkpoint: Checkpoint, ops: Backend[Any]) -> None:
        self._ops, self._spec = ops, checkpoint.spec
        self._positions = Positions(ops, checkpoint, with_table=True)
        step = max(1, _BATCH_TOKENS // len(windows[0]))
        self._batches = [_make_batch(windows[i : i + step], ops.device) for i in range(0, len(windows), step)]
        ids = torch.tensor([token for window in windows for token in window])
        self.hidden = torch.empty(len(ids), self._spec.hidden_size)  # [num_tokens, hidden]
        self.states = self.hidden.split([len(batch.token_ids) for batch in self._batches])  # views, by batch

        table = checkpoint.matrices[checkpoint.layout.names.embedding]
        for rows in row_chunks(table.shape):
            inside = (ids >= rows.start) & (ids < rows.stop)
            if inside.any():
                self.hidden[inside] = fold(
                    table.read(rows).rows(ids[inside] - rows.start).dequantize(), table.transform, table.shape[1]
                )
        for x, batch in zip(self.states, self._batches, strict=True):
            x.copy_(self._positions.add_to(x.to(ops.device), batch.positions))

    def advance(self, block: Block) -> None:
        for index, x in enumerate(self.states):
            x.copy_(block(x.to(self._ops.device), *self.context(index)))

    def context(self, index: int) -> tuple[Tensor | None, KVCache, Batch]:
        """What a block needs beside the hidden states of that batch."""
        batch, spec = self._batches[index], self._spec
        num_blocks = batch.page_tables[0].block_tables.numel()
        cache = self._ops.new_kv_cache(num_blocks, spec.num_key_value_heads, spec.head_dim)
        return self._positions.angles(batch.positions), cache, batch


def _make_batch(windows: list[list[int]], device: torch.device) -> Batch:
    """Whole windows, none longer than the first, each in blocks of its own."""
    width = ceil_div(len(windows[0]), KV_BLOCK)
    tables = [list(range(first, first + width)) for first in range(0, len(windows) * width, width)]
    return make_batch([range(len(window)) for window in windows], tables, list(chain(*windows)), device)
