"""One rank's weights and KV memory, and the running of a plan on them."""

from typing import Any, NoReturn

import torch

from nybble_kernels.backend import Backend
from nybble_model.backends import is_out_of_memory
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, first_line
from nybble_model.host import release_freed_memory
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import make_shard
from nybble_server.engine.plan import Memory, Numerics, Placement, Plan, Result
from nybble_server.worker.collectives import Collectives
from nybble_server.worker.input_buffers import InputBuffers
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.sampler import pick_tokens


def describe(ops: Backend[Any], checkpoint: Checkpoint) -> Numerics:
    dtype, kv_dtype = (str(dtype).removeprefix("torch.") for dtype in (ops.dtype, ops.kv_dtype))
    return Numerics(
        backend=ops.name,
        hardware=ops.detail,
        on_gpu=ops.device.type == "cuda",
        activations="int8" if ops.int8_activations and checkpoint.format != "dense" else dtype,
        activation_bytes=ops.dtype.itemsize,
        kv_dtype=kv_dtype,
        kv_bytes=ops.kv_dtype.itemsize,
    )


class ModelRunner:
    def __init__(
        self,
        ops: Backend[Any],
        checkpoint: Checkpoint,
        placement: Placement,
        rank: int = 0,
        peers: Collectives | None = None,
    ) -> None:
        self._ops, self._rank, self._peers, self._spec = ops, rank, peers, checkpoint.spec
        self.limits = limits = placement.limits
        self._shard = shard = make_shard(checkpoint, placement.tensor_size, placement.boundaries, rank)
        self._meter = MemoryMeter(ops.device)
        try:
            decoder = Decoder(ops, checkpoint, shard, peers.all_reduce if peers and placement.tensor_size > 1 else None)
            caches = decoder.new_kv_caches(limits.num_blocks)
            shape = (limits.max_tokens_per_step, self._spec.hidden_size)
            hidden = None if shard.has_embedding else torch.zeros(shape, dtype=ops.dtype, device=ops.device)
            self._inputs = InputBuffers(limits, ops.device, hidden, split_drafts=ops.has_decode_graphs)
            self._forward = ops.capture(lambda batch: decoder(batch, caches), self._inputs.buffers)
        except Exception as error:
            self._fail(error, "while loading")
        release_freed_memory()

        self._weights_bytes = decoder.nbytes
        self._block_bytes = sum(cache.nbytes for cache in caches) // limits.num_blocks
        # A CPU's blocks become resident as they are first used, which the pool does in rising order.
        self._num_resident_blocks = 0 if ops.device.type == "cpu" else limits.num_blocks

    def run(self, plan: Plan) -> list[Result] | None:
        """Only the first rank of the last stage has results."""
        size, peers = self._inputs.write(plan), self._peers
        try:
            if peers and (hidden := self._inputs.buffers.hidden) is not None:
                peers.receive_into(hidden[: size.num_tokens])
            output = self._forward(size)
            self._num_resident_blocks = max(self._num_resident_blocks, *(max(work.blocks) + 1 for work in plan))
            if peers and not self._shard.has_head:
                peers.send_on(output)
                return None
            logits = peers.gather_logits(output, self._spec.vocab_size) if peers else output
            return None if logits is None else pick_tokens(self._ops, logits, plan)
        except Exception as error:
            self._fail(error, f"in a step of {size.num_tokens} tokens")

    def memory(self) -> Memory:
        used_bytes, peak_bytes = self._meter.used_and_peak_bytes()
        kv_bytes = self._num_resident_blocks * self._block_bytes
        return Memory(
            rank=self._rank,
            device=str(self._ops.device),
            weights_bytes=self._weights_bytes,
            kv_bytes=kv_bytes,
            other_bytes=max(0, used_bytes - self._weights_bytes - kv_bytes),
            peak_bytes=peak_bytes,
        )

    def _fail(self, error: Exception, when: str) -> NoReturn:
        if not is_out_of_memory(error):
            raise error
        raise NybbleError(
            f"Rank {self._rank} ran out of memory on {self._ops.device} {when} ({first_line(error)}).",
            "Lower --gpu-memory-utilization or --max-num-batched-tokens, or use fewer bits or more devices.",
        ) from None


class _Finished(list[Result]):
    """A Future's locks would take a percent of a small model's step."""

    def result(self) -> list[Result]:
        return self


class LocalWorker:
    """`Workers` for a single rank, which runs in the engine's own process."""

    def __init__(self, worker: ModelRunner) -> None:
        self._worker, self.limits = worker, worker.limits

    def submit(self, plan: Plan) -> _Finished:
        results = self._worker.run(plan)
        assert results is not None
        return _Finished(results)

    def memory(self) -> list[Memory]:
        return [self._worker.memory()]

    def close(self) -> None:
        """It has nothing but memory, which goes with the last reference."""
