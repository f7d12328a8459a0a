"""Replays decode steps from CUDA graphs, one for each bucket of batch sizes."""

# A decode step's kernels last microseconds, less than Python takes to launch one. A graph fixes their grids
# and buffers, so a step is padded up to its bucket with sequences of one token at position -1 and slot -1,
# which attention neither stores nor reads the cache for. No other op mixes rows.
#
# Everything here depends on the buffers' sizes and a step's size alone, so the ranks of a stage stay in step.

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.triton.tiles import MAX_SHORT

Work = Callable[[], object]
Recorder = Callable[[Work], Work]  # returns what repeats the work


def buckets(max_size: int) -> list[int]:
    """The batch sizes that get a graph: 1, 2, 4, 8, then multiples of 16, which a matmul pads to anyway."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), *range(512, max_size, 128)]
    return [size for size in sizes if size < max_size] + [max_size]


def graph_recorder(device: torch.device) -> Recorder:
    """On a GPU, records graphs that share their memory, so that only one may run at a time."""
    if device.type != "cuda" or INTERPRETED:
        return lambda work: work
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            # Compiling, and the first use of cuBLAS or NCCL on a stream, cannot be captured.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            # NCCL's watchdog polls events from its own thread, which the default mode takes for an error.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                work()
        return graph.replay

    return record


class CapturedSteps:
    """A forward pass whose decode steps replay from graphs. `Backend.capture` returns it.

    A run may also overwrite the rows of `buffers` that its step does not use.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], buffers: Batch, record: Recorder) -> None:
        self._forward, self._buffers = forward, buffers
        max_tokens, max_logits = len(buffers.token_ids), len(buffers.logit_rows)
        self._buckets = buckets(min(buffers.size.num_seqs, max_tokens, max(1, max_logits)))
        self._counting = torch.arange(max_tokens + 1, dtype=torch.int32, device=buffers.positions.device)
        if buffers.hidden is not None:
            buffers.hidden.zero_()

        # A prompt for each height of tile compiles all that an eager step can launch.
        for num_tokens in (2, MAX_SHORT + 1):
            if num_tokens <= max_tokens and not INTERPRETED:
                self._run_padding_prompt(num_tokens)

        self._pad(0, self._buckets[-1])
        row = self._decode(1)
        # One for all graphs, which would otherwise each keep their own logits.
        self._result = row.new_empty((self._buckets[-1], row.shape[1]))
        # The largest goes first, so that the others fit in the memory that it leaves.
        self._graphs = {size: record(partial(self._decode_into_result, size)) for size in reversed(self._buckets)}

    def __call__(self, size: BatchSize) -> Tensor:
        only_decodes = size.num_tokens == size.num_seqs == size.num_logits
        if not only_decodes or not 0 < size.num_seqs <= self._buckets[-1]:
            return self._forward(self._buffers.first(size))
        bucket = self._buckets[bisect_left(self._buckets, size.num_seqs)]
        if size.num_seqs < bucket:
            self._pad(size.num_seqs, bucket)
        self._graphs[bucket]()
        return self._result[: size.num_seqs]

    def _run_padding_prompt(self, num_tokens: int) -> None:
        """One sequence whose positions are all negative, so that it touches no KV memory."""
        self._pad(0, num_tokens)
        self._buffers.seq_starts[1:2].fill_(num_tokens)
        self._buffers.positions[:1].fill_(-num_tokens)
        self._forward(self._buffers.first(BatchSize(num_tokens=num_tokens, num_seqs=1, num_logits=num_tokens)))

    def _pad(self, start: int, end: int) -> None:
        """Make those rows padding. Token ids may stay stale, since `embed` takes any."""
        buffers = self._buffers
        buffers.positions[start:end].fill_(-1)
        for table in buffers.page_tables:
            table.slots[start:end].fill_(-1)
        for counts in (buffers.seq_starts[start : end + 1], buffers.logit_rows[start:end]):
            counts.copy_(self._counting[start : start + len(counts)])

    def _decode(self, size: int) -> Tensor:
        return self._forward(self._buffers.first(BatchSize(num_tokens=size, num_seqs=size, num_logits=size)))

    def _decode_into_result(self, size: int) -> None:
        self._result[:size].copy_(self._decode(size))
