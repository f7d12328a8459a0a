"""Windows of text on their way through the model, one block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from nybble_kernels.backend import KVCache
from nybble_kernels.batch import KV_BLOCK, Batch
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weights import Weight
from nybble_model.decoder import Block
from nybble_model.layers import Positions
from nybble_model.layout import Role
from nybble_model.spec import ModelSpec
from nybble_quantize.matrices import row_chunks
from nybble_quantize.statistics import InputStatistics

_BATCH_TOKENS = 2048  # enough to hide the cost of dequantizing a weight


class _Seen(Exception):
    """Ends a pass through a block once the wanted input has been computed."""


class Stream:
    """Holds the hidden states in host memory. Only one batch of them is on the device at a time."""

    def __init__(
        self,
        windows: list[list[int]],
        embedding: Callable[[slice], Weight],
        positions: Positions,
        ops: ReferenceBackend,
        spec: ModelSpec,
    ) -> None:
        """`embedding` reads rows of the table."""
        self._positions, self._ops, self._spec = positions, ops, spec
        step = max(1, _BATCH_TOKENS // len(windows[0]))
        self._batches = [_make_batch(windows[i : i + step], ops.device) for i in range(0, len(windows), step)]
        ids = torch.tensor([token for window in windows for token in window])
        self.hidden = torch.empty(len(ids), spec.hidden_size)  # [num_tokens, hidden]
        self._by_batch = self.hidden.split([len(batch.token_ids) for batch in self._batches])

        for rows in row_chunks((spec.vocab_size, spec.hidden_size)):
            inside = (ids >= rows.start) & (ids < rows.stop)
            self.hidden[inside] = embedding(rows).rows(ids[inside] - rows.start).dequantize()
        for x, batch in zip(self._by_batch, self._batches, strict=True):
            x.copy_(positions.add_to(x.to(ops.device), batch.positions))

    def advance(self, block: Block) -> None:
        for x, arguments in zip(self._by_batch, self._block_arguments(), strict=True):
            x.copy_(block(*arguments))

    def observe(self, block: Block, role: Role, width: int) -> InputStatistics:
        """The statistics of what the block would feed to one of its projections."""
        statistics = InputStatistics(width, self._ops.device)

        def record(x: Tensor) -> list[Tensor]:
            statistics.add(x)
            raise _Seen

        projection, block.projections[role] = block.projections[role], record
        for arguments in self._block_arguments():
            with contextlib.suppress(_Seen):
                block(*arguments)
        block.projections[role] = projection
        return statistics

    def observe_head(self, final_norm: Callable[[Tensor], Tensor]) -> InputStatistics:
        statistics = InputStatistics(self._spec.hidden_size, self._ops.device)
        for x in self._by_batch:
            statistics.add(final_norm(x.to(self._ops.device)))
        return statistics

    def _block_arguments(self) -> Iterator[tuple[Tensor, Tensor | None, KVCache, Batch]]:
        num_blocks = self._batches[0].block_tables.numel()  # the first batch is the largest
        cache = self._ops.new_kv_cache(num_blocks, self._spec.num_key_value_heads, self._spec.head_dim)
        for x, batch in zip(self._by_batch, self._batches, strict=True):
            yield x.to(self._ops.device), self._positions.angles(batch.positions), cache, batch


def _make_batch(windows: list[list[int]], device: torch.device) -> Batch:
    """Whole windows, none longer than the first, each in blocks of its own."""

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    width = ceil_div(len(windows[0]), KV_BLOCK)
    return Batch(
        token_ids=tensor([token for window in windows for token in window]),
        positions=tensor([p for window in windows for p in range(len(window))]),
        slots=tensor([s * width * KV_BLOCK + p for s, window in enumerate(windows) for p in range(len(window))]),
        seq_starts=tensor([0, *accumulate(map(len, windows))]),
        block_tables=tensor(list(range(len(windows) * width))).view(-1, width),
        logit_rows=tensor([]),
    )
