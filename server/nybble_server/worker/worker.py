"""A worker in the engine's own process."""

from concurrent.futures import Future
from typing import Any

from nybble_kernels.backend import Backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.decoder import Decoder
from nybble_model.sharding import Shard
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, Memory, Plan, Result
from nybble_server.worker.budget import plan_limits
from nybble_server.worker.inputs import Inputs
from nybble_server.worker.meter import MemoryMeter
from nybble_server.worker.sampler import pick_tokens


class Worker:
    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, config: EngineConfig) -> None:
        self._ops = ops
        self._meter = MemoryMeter(ops.device)
        usable_bytes = self._meter.usable_bytes(config.gpu_memory_utilization)

        def limits_beside(weights_bytes: int) -> Limits:
            return plan_limits(
                config,
                checkpoint.spec,
                usable_bytes=usable_bytes,
                weights_bytes=weights_bytes,
                kv_element_bytes=ops.kv_dtype.itemsize,
                on_gpu=ops.device.type == "cuda",
            )

        # Refuses before any weight is read. A 16-bit back end halves fp32 weights.
        limits_beside(min(checkpoint.nbytes, checkpoint.num_parameters * ops.dtype.itemsize))
        decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
        self.limits = limits_beside(decoder.nbytes)
        caches = decoder.new_kv_caches(self.limits.num_blocks)
        self._inputs = Inputs(self.limits, ops.device)
        self._forward = ops.capture(lambda batch: decoder(batch, caches), self._inputs.buffers)

        self._weights_bytes = decoder.nbytes
        self._block_bytes = sum(cache.nbytes for cache in caches) // self.limits.num_blocks
        # A CPU's blocks become resident as they are first used, which the pool does in rising order.
        self._num_resident_blocks = 0 if ops.device.type == "cpu" else self.limits.num_blocks

    def submit(self, plan: Plan) -> Future[list[Result]]:
        future: Future[list[Result]] = Future()
        future.set_result(pick_tokens(self._ops, self._forward(self._inputs.write(plan)), plan))
        self._num_resident_blocks = max(self._num_resident_blocks, *(max(work.blocks) + 1 for work in plan))
        return future

    def memory(self) -> list[Memory]:
        used_bytes, peak_bytes = self._meter.used_and_peak_bytes()
        kv_bytes = self._num_resident_blocks * self._block_bytes
        memory = Memory(
            rank=0,
            device=str(self._ops.device),
            weights_bytes=self._weights_bytes,
            kv_bytes=kv_bytes,
            other_bytes=max(0, used_bytes - self._weights_bytes - kv_bytes),
            peak_bytes=peak_bytes,
        )
        return [memory]
