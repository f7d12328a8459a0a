"""Replays steps from CUDA graphs, one for each bucket of sizes."""

# A small step's kernels last microseconds, less than Python takes to launch one. A graph fixes their grids and
# buffers, so a step is padded up to its bucket. Padding tokens have position -1 and slot -1, for which attention
# neither writes nor reads the cache, and no other op mixes rows. In a step that only decodes each is a sequence.
# In a step with a prompt they belong to no sequence, and the padding sequences are empty.
# Padding sequences have no slot of recurrent state.
#
# Everything here depends on the buffers' sizes and a step's size alone, so the ranks of a stage stay in step.

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from nybble_kernels.batch import NO_SLOT, Batch, BatchSize
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.triton.tiles import STEP_SIZES

Work = Callable[[], object]
Recorder = Callable[[Work], Work]  # returns what repeats the work

_MAX_PROMPT_TOKENS = 512  # in a graph. A longer step keeps the card busy while Python launches it.
_FEW_LOGITS = 16  # which cost the head no more than one


def buckets(max_size: int) -> list[int]:
    """The numbers of tokens that get a graph: 1, 2, 4, 8, then multiples of 16, which a matmul pads to anyway."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), *range(512, max_size, 128)]
    return [size for size in sizes if size < max_size] + [max_size]


def decode_sizes(limits: BatchSize) -> list[BatchSize]:
    """The steps that only decode and get a graph, smallest first."""
    most = min(limits.num_tokens, limits.num_seqs, max(1, limits.num_logits))
    return [BatchSize(size, size, size) for size in buckets(most)]


def prompt_sizes(limits: BatchSize) -> list[BatchSize]:
    """The steps with a prompt that get a graph, smallest first. Each has fewer sequences than tokens."""
    sizes = []
    for num_tokens in buckets(min(limits.num_tokens, _MAX_PROMPT_TOKENS))[1:]:
        num_seqs = min(limits.num_seqs, num_tokens - 1)
        most_logits = min(limits.num_logits, num_tokens)
        for num_logits in sorted({min(_FEW_LOGITS, most_logits), most_logits}):
            sizes.append(BatchSize(num_tokens, num_seqs, num_logits))
    return sizes


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might free an older graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def eager_recorder(work: Work) -> Work:
    """Records no graph. A step keeps the padded shape that its graph would have, and so the same sums."""
    if not INTERPRETED:
        work()  # which compiles its kernels before a request needs them
    return work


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
            with _no_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
        return graph.replay

    return record


class CapturedSteps:
    """A forward pass whose small steps replay from graphs. `Backend.capture` returns it.

    A run may also overwrite the rows of `buffers` that its step does not use.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], buffers: Batch, record: Recorder) -> None:
        self._forward, self._buffers = forward, buffers
        limits = buffers.size
        self._decode_sizes, self._prompt_sizes = decode_sizes(limits), prompt_sizes(limits)
        if buffers.hidden is not None:
            buffers.hidden.zero_()
        if not INTERPRETED:
            self._compile_eager_steps()

        # A pipeline stage before the last returns a row for each token, and so even without logits.
        probe = self._run_padding(BatchSize(1, 1, 0))
        self._returns_tokens = len(probe) > 0
        sizes = sorted(self._decode_sizes + self._prompt_sizes, reverse=True)
        # One for all graphs, which would otherwise each keep their own logits.
        self._result = probe.new_empty((max(map(self._num_rows, sizes)), probe.shape[1]))
        self._graphs = {}
        for size in sizes:  # the largest goes first, so that the others fit in the memory that it leaves
            self._pad(BatchSize(0, 0, 0), size)
            self._graphs[size] = record(partial(self._run_into_result, size))

    def __call__(self, size: BatchSize) -> Tensor:
        bucket = self._find_bucket(size)
        if bucket is None:
            return self._forward(self._buffers.first(size))
        self._pad(size, bucket)
        self._graphs[bucket]()
        return self._result[: self._num_rows(size)]

    def _find_bucket(self, size: BatchSize) -> BatchSize | None:
        """The smallest graph that holds the step."""
        if size.num_tokens == 0:
            return None
        for bucket in self._decode_sizes if size.num_tokens == size.num_seqs else self._prompt_sizes:
            if bucket.num_tokens >= size.num_tokens and bucket.num_logits >= size.num_logits:
                return bucket
        return None

    def _compile_eager_steps(self) -> None:
        """Run a step for each way to multiply, in the layers and in the head, so that no later one compiles."""
        limits = self._buffers.size
        for count in (*STEP_SIZES, STEP_SIZES[-1] + 1):
            num_tokens = min(count, limits.num_tokens)
            self._run_padding(BatchSize(num_tokens, 1, min(num_tokens, limits.num_logits)))

    def _run_padding(self, size: BatchSize) -> Tensor:
        self._pad(BatchSize(0, 0, 0), size)
        return self._forward(self._buffers.first(size))

    def _pad(self, size: BatchSize, bucket: BatchSize) -> None:
        """Make all of the bucket beyond the step padding. Token ids may stay stale, since `embed` takes any."""
        buffers = self._buffers
        if size.num_tokens < bucket.num_tokens:
            buffers.positions[size.num_tokens : bucket.num_tokens].fill_(-1)
            for table in buffers.page_tables:
                table.slots[size.num_tokens : bucket.num_tokens].fill_(-1)
        if size.num_logits < bucket.num_logits:
            buffers.logit_rows[size.num_logits : bucket.num_logits].zero_()
        if size.num_seqs < bucket.num_seqs < bucket.num_tokens:  # a step that only decodes does not read them
            buffers.seq_starts[size.num_seqs : bucket.num_seqs + 1].fill_(size.num_tokens)
        if size.num_seqs < bucket.num_seqs and buffers.states is not None:
            buffers.states.slots[size.num_seqs : bucket.num_seqs].fill_(NO_SLOT)

    def _num_rows(self, size: BatchSize) -> int:
        return size.num_tokens if self._returns_tokens else size.num_logits

    def _run_into_result(self, size: BatchSize) -> None:
        self._result[: self._num_rows(size)].copy_(self._forward(self._buffers.first(size)))
