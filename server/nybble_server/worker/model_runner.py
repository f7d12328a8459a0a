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
    """The precision in which that back end would run the checkpoint."""
    rounds_activations = ops.int8_activations and checkpoint.format != "dense"
    return Numerics(
        backend=ops.name,
        hardware=ops.detail,
        on_gpu=ops.device.type == "cuda",
        activations="int8" if rounds_activations else _dtype_name(ops.dtype),
        activation_bytes=ops.dtype.itemsize,
        kv_dtype=_dtype_name(ops.kv_dtype),
        kv_bytes=ops.kv_dtype.itemsize,
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ModelRunner:
    """Loads one rank's shard, captures its forward pass, and replays that for each plan."""

    def __init__(
        self,
        ops: Backend[Any],
        checkpoint: Checkpoint,
        placement: Placement,
        rank: int = 0,
        peers: Collectives | None = None,
    ) -> None:
        self._ops = ops
        self._rank = rank
        self._peers = peers
        self._spec = checkpoint.spec
        self.limits = placement.limits
        self._shard = make_shard(checkpoint.spec, placement.tensor_size, placement.boundaries, rank)
        self._meter = MemoryMeter(ops.device)
        pool_sizes = [pool.num_blocks for pool in self.limits.pools]
        try:
            self._load(checkpoint, pool_sizes)
        except Exception as error:
            self._fail(error, "while loading")
        release_freed_memory()
        # A CPU's blocks become resident as they are first used, which a pool does in rising order.
        self._num_resident_blocks = [0] * len(pool_sizes) if ops.device.type == "cpu" else pool_sizes

    def run(self, plan: Plan) -> list[Result] | None:
        """Compute one step. Only the first rank of the last stage has results."""
        size = self._inputs.write(plan)
        peers = self._peers
        try:
            hidden = self._inputs.buffers.hidden
            if peers and hidden is not None:
                peers.receive_into(hidden[: size.num_tokens])
            output = self._forward(size)
            self._note_resident_blocks(plan)
            if peers and not self._shard.has_head:
                peers.send_on(output)
                return None
            logits = peers.gather_logits(output, self._spec.vocab_size) if peers else output
            return None if logits is None else pick_tokens(self._ops, logits, plan)
        except Exception as error:
            self._fail(error, f"in a step of {size.num_tokens} tokens")

    def memory(self) -> Memory:
        """What the rank's device holds now."""
        used_bytes, peak_bytes = self._meter.used_and_peak_bytes()
        kv_bytes = sum(count * size for count, size in zip(self._num_resident_blocks, self._block_bytes, strict=True))
        return Memory(
            rank=self._rank,
            device=str(self._ops.device),
            weights_bytes=self._weights_bytes,
            kv_bytes=kv_bytes,
            other_bytes=max(0, used_bytes - self._weights_bytes - kv_bytes),
            peak_bytes=peak_bytes,
        )

    def _load(self, checkpoint: Checkpoint, pool_sizes: list[int]) -> None:
        ops = self._ops
        decoder = Decoder(ops, checkpoint, self._shard, self._peers.all_reduce if self._peers else None)
        self._weights_bytes = decoder.nbytes

        caches = decoder.new_kv_caches(pool_sizes)
        self._block_bytes = [0] * len(pool_sizes)
        for index in self._shard.layers:
            for state in self._spec.layers[index].states:
                group = self._spec.cache_groups.index(state.group)
                self._block_bytes[group] += caches[state.name].nbytes // pool_sizes[group]

        hidden = None
        if not self._shard.has_embedding:
            shape = (self.limits.max_tokens_per_step, self._spec.hidden_size)
            hidden = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
        self._inputs = InputBuffers(self.limits, ops.device, hidden, split_drafts=ops.has_decode_graphs)
        self._forward = ops.capture(lambda batch: decoder(batch, caches), self._inputs.buffers)

    def _note_resident_blocks(self, plan: Plan) -> None:
        resident = self._num_resident_blocks
        for work in plan:
            for group, table in enumerate(work.block_tables):
                resident[group] = max(resident[group], max(table) + 1)

    def _fail(self, error: Exception, when: str) -> NoReturn:
        if not is_out_of_memory(error):
            raise error
        raise NybbleError(
            f"Rank {self._rank} ran out of memory on {self._ops.device} {when} ({first_line(error)}).",
            "Lower --gpu-memory-utilization or --max-num-batched-tokens, or use fewer bits or more devices.",
        ) from None


class _Finished:
    """A plan that has already run. A Future's locks would take a percent of a small model's step."""

    def __init__(self, results: list[Result]) -> None:
        self._results = results

    def result(self) -> list[Result]:
        return self._results


class LocalWorker:
    """`Workers` for a single rank, which runs in the engine's own process."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.limits = runner.limits

    def submit(self, plan: Plan) -> _Finished:
        results = self._runner.run(plan)
        assert results is not None
        return _Finished(results)

    def memory(self) -> list[Memory]:
        return [self._runner.memory()]

    def close(self) -> None:
        """It has nothing but memory, which goes with the last reference."""
