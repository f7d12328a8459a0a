"""One rank's weights and KV memory, and the running of a plan on them."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import msgspec
import torch

from nybble_kernels.backend import Backend
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import release_freed_memory
from nybble_model.nn.decoder import HiddenSink
from nybble_model.nn.rounding import NONE_SPARED, Rounding
from nybble_model.out_of_memory import explained, explaining
from nybble_model.storage.folder import read_config
from nybble_server.engine.plan import (
    Limits,
    Memory,
    Numerics,
    Placement,
    Plan,
    PoolSize,
    Result,
    RoundingReport,
    StateSlots,
)
from nybble_server.worker.adapters import WorkerAdapters, check_lora_kernels
from nybble_server.worker.collectives import Collectives
from nybble_server.worker.draft_runner import DraftRunner
from nybble_server.worker.expert_check import check_experts
from nybble_server.worker.input_buffers import InputBuffers
from nybble_server.worker.kernel_check import check_kernels
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.pooler import Pooler
from nybble_server.worker.rank_weights import RankWeights
from nybble_server.worker.rounding_survey import RoundingSurvey
from nybble_server.worker.sampler import pick_tokens, reads_only_best
from nybble_server.worker.trial_steps import largest_plans

log = logging.getLogger(__name__)

_SEGMENT_BYTES = 2 << 20  # torch rounds each large allocation on a GPU up to a multiple of this
SMALLER_MODEL = "Use fewer bits or more devices, or stop other programs that use the memory."
_SMALLER_STEPS = "Lower --max-num-batched-tokens or --max-num-seqs, or use fewer bits or more devices."
_SMALLER_CACHE = "Lower --gpu-memory-utilization or --max-num-batched-tokens, or use fewer bits or more devices."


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
        has_decode_graphs=ops.has_decode_graphs,
        maps_weights=ops.maps_weights,
    )


def is_changed_by_overrides(checkpoint: Checkpoint) -> bool:
    """Whether it computes anything else than its own config.json says. A longer context alone does not count."""
    try:
        stated = read_layout(read_config(checkpoint.folder)).spec
    except NybbleError:
        return True
    return replace(stated, max_position_embeddings=checkpoint.spec.max_position_embeddings) != checkpoint.spec


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ModelRunner:
    """Loads one rank's shard, captures its forward pass, and replays that for each plan.

    Make it, `survey_rounding`, `measure_kv_room`, `allocate`, then `run`. All ranks make the same calls in that order.
    """

    limits: Limits

    def __init__(
        self,
        ops: Backend[Any],
        checkpoint: Checkpoint,
        placement: Placement,
        weights: RankWeights,
        rank: int = 0,
        peers: Collectives | None = None,
        *,
        drafter: Checkpoint | None = None,
        verify: bool = False,
    ) -> None:
        """Load the weights. With `verify`, check a GPU's kernels against the reference, and experts against a probe."""
        self._ops = ops
        self._rank = rank
        self._peers = peers
        self._spec = checkpoint.spec
        self._planned_limits = placement.limits
        self._shard = weights.shard
        self._weights = weights
        self._meter = MemoryMeter(ops.device)
        with self._explaining("while loading", SMALLER_MODEL):
            if verify and ops.has_decode_graphs:
                limits = placement.limits
                check_kernels(
                    ops, checkpoint, self._shard, limits.max_model_len, limits.max_tokens_per_step, limits.states
                )
                self._meter.release_dropped()
            self._decoder = weights.load(checkpoint)
            checks_experts = verify and weights.recalled is None
            self.adapters: WorkerAdapters | None = None
            if placement.limits.max_loras:
                if verify and ops.has_decode_graphs:
                    check_lora_kernels(ops)
                self.adapters = WorkerAdapters(ops, checkpoint, self._shard, placement.limits)
            if checks_experts and checkpoint.manifest is not None and not is_changed_by_overrides(checkpoint):
                check_experts(ops, self._decoder, checkpoint.manifest.probe)
            self._drafter = None
            if drafter is not None and self._shard.has_head and self._shard.rank.index == 0:
                self._drafter = DraftRunner(ops, drafter, self._decoder, is_only_rank=peers is None)
            self._pooler = None
            if placement.embedder is not None and self._shard.has_head and self._shard.rank.index == 0:
                shape = (placement.limits.max_tokens_per_step, self._spec.hidden_size)
                outputs = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
                self._pooler = Pooler(placement.embedder, checkpoint.folder, outputs)
        self._report: RoundingReport | None = None
        self._rounding = NONE_SPARED
        self._kv_dtype = ops.kv_dtype

    def survey_rounding(self, checkpoint: Checkpoint, compute: ComputeConfig) -> RoundingReport | None:
        """Measure what rounding costs the model, and avoid what costs too much. None unless it computes in float32."""
        if self._ops.dtype != torch.float32:
            return None
        report = self._weights.recalled
        if report is None:
            survey = RoundingSurvey(self._ops, checkpoint, self._decoder, self._shard, self._peers)
            with self._explaining("while loading", SMALLER_MODEL):
                report = survey.run(may_widen_cache=compute.dtype == "auto" and compute.kv_cache_dtype == "auto")
        self._report = report
        self._rounding = Rounding(frozenset(report.spared))
        if report.widens_cache:
            self._kv_dtype = torch.float32
        return report

    def measure_kv_room(self, memory_share: float) -> int | None:
        """The bytes that a GPU has left for the KV cache once it holds its graphs and has run the largest steps.

        None on a CPU, whose cache takes memory only as it fills.
        """
        if not self._meter.is_gpu:
            return None
        planned = self._planned_limits
        limits = msgspec.structs.replace(planned, pools=[PoolSize(1, pool.window) for pool in planned.pools])
        if planned.states is not None:
            limits = msgspec.structs.replace(
                limits, states=StateSlots(num_running=1, num_snapshots=0, max_drafts=planned.states.max_drafts)
            )
        with self._explaining(f"in a trial step of {limits.max_tokens_per_step} tokens", _SMALLER_STEPS):
            self._meter.release_cached()
            self._capture(limits)
            self._meter.release_cached()
            for plan in largest_plans(limits):
                self._run(plan)
            spare_bytes = self._meter.spare_bytes(memory_share)
            # A graph holds the cache's addresses, so the real cache needs new ones, which take the same room.
            del self._forward, self._inputs
            if self._drafter is not None:
                self._drafter.release()
            self._meter.release_dropped()
        layers = self._shard.layers
        num_tensors = 2 * len(self._spec.states(layers)) + len(self._spec.recurrent_states(layers))
        if self._drafter is not None:
            num_tensors += self._drafter.num_paged_tensors
        room_bytes = spare_bytes - num_tensors * _SEGMENT_BYTES
        log.info(
            "After a trial step of %d tokens, %s has %s left for the KV cache.",
            limits.max_tokens_per_step,
            self._ops.device,
            format_bytes(max(0, room_bytes)),
        )
        return room_bytes

    def allocate(self, limits: Limits) -> None:
        """Make the KV cache, and capture the forward pass on it. Only its sizes may differ from the plan."""
        with self._explaining("while making the KV cache", _SMALLER_CACHE):
            self._capture(limits)
        release_freed_memory()

    def record_checks(self) -> None:
        """Note that all start-up checks have passed, if the weights are mapped."""
        if self._report is not None:
            self._weights.record_checks(self._report)

    def run(self, plan: Plan) -> list[Result] | None:
        """Compute one step. Only the first rank of the last stage has results."""
        try:
            return self._run(plan)
        except Exception as error:
            num_tokens = sum(len(work.token_ids) for work in plan)
            explanation = explained(error, self._ran_out(f"in a step of {num_tokens} tokens"), _SMALLER_CACHE)
            if explanation is None:
                raise
            raise explanation from None

    def draft(self, plan: Plan) -> list[Result] | None:
        """Compute a pass of the drafter, if it is on this rank."""
        if self._drafter is None:
            return None
        with self._explaining("while drafting", _SMALLER_CACHE):
            return self._drafter.run(plan)

    def memory(self) -> Memory:
        """What the rank's device holds now."""
        mapped = self._weights.cache.memory()
        weights_bytes = self._decoder.nbytes - (0 if mapped is None else mapped.nbytes - mapped.resident_bytes)
        used_bytes, peak_bytes = self._meter.used_and_peak_bytes()
        adapter_bytes = 0 if self.adapters is None else self.adapters.nbytes
        kv_bytes = sum(count * size for count, size in zip(self._num_resident_blocks, self._block_bytes, strict=True))
        state_bytes = self._num_resident_slots * self._slot_bytes
        draft_bytes = 0 if self._drafter is None else self._drafter.nbytes(self._num_resident_blocks[0])
        return Memory(
            rank=self._rank,
            device=str(self._ops.device),
            weights_bytes=weights_bytes,
            mapped=mapped,
            adapter_bytes=adapter_bytes,
            kv_bytes=kv_bytes,
            state_bytes=state_bytes,
            draft_bytes=draft_bytes,
            other_bytes=max(0, used_bytes - draft_bytes - adapter_bytes - weights_bytes - kv_bytes - state_bytes),
            peak_bytes=peak_bytes,
        )

    def _run(self, plan: Plan) -> list[Result] | None:
        self._weights.cache.recheck_if_written()
        size = self._inputs.write(plan)
        if self.adapters is not None:
            self.adapters.prepare(plan)
        peers = self._peers
        hidden = self._inputs.buffers.hidden
        if peers and hidden is not None:
            peers.receive_into(hidden[: size.num_tokens])
        output = self._forward(size)
        self._note_resident_blocks(plan)
        if peers and not self._shard.has_head:
            peers.send_on(output)
            return None
        if plan and plan[0].pooling is not None:
            return None if self._pooler is None else self._pooler.pool(plan)
        logits: torch.Tensor | None = output
        if peers:
            logits = peers.gather_logits(output, self._spec.vocab_size, only_best=reads_only_best(plan))
        return None if logits is None else pick_tokens(self._ops, logits, plan)

    def _capture(self, limits: Limits) -> None:
        ops, decoder, rounding = self._ops, self._decoder, self._rounding
        self.limits = limits
        pool_sizes = [pool.num_blocks for pool in limits.pools]
        # A CPU's blocks and slots become resident as they are first used, which a pool does in rising order.
        self._num_resident_blocks = pool_sizes if self._meter.is_gpu else [0] * len(pool_sizes)
        num_slots = limits.states.num_slots if limits.states else 1
        max_drafts = limits.states.max_drafts if limits.states else 0
        self._num_resident_slots = num_slots if self._meter.is_gpu else 0

        caches = decoder.new_kv_caches(pool_sizes, self._kv_dtype, num_slots=num_slots, max_drafts=max_drafts)
        recurrent_states = self._spec.recurrent_states(self._shard.layers)
        self._slot_bytes = sum(caches[state.name].nbytes for state in recurrent_states) // num_slots
        self._block_bytes = [0] * len(pool_sizes)
        for state in self._spec.states(self._shard.layers):
            group = self._spec.cache_groups.index(state.group)
            self._block_bytes[group] += caches[state.name].nbytes // pool_sizes[group]

        hidden_sink: HiddenSink | None = None if self._pooler is None else self._pooler.hidden_sink
        if self._drafter is not None:
            self._drafter.allocate(limits)
            hidden_sink = self._drafter.hidden_sink
        hidden = None
        if not self._shard.has_embedding:
            shape = (self.limits.max_tokens_per_step, decoder.received_width)
            hidden = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
        self._inputs = InputBuffers(self.limits, ops.device, hidden, split_drafts=ops.has_decode_graphs)
        adapters = None if self.adapters is None else self.adapters.slots
        self._forward = ops.capture(
            lambda batch: decoder(batch, caches, rounding=rounding, hidden_sink=hidden_sink, adapters=adapters),
            self._inputs.buffers,
        )

    def _note_resident_blocks(self, plan: Plan) -> None:
        resident = self._num_resident_blocks
        for work in plan:
            for group, table in enumerate(work.block_tables):
                resident[group] = max(resident[group], max(table) + 1)
            if work.state is not None:
                self._num_resident_slots = max(self._num_resident_slots, work.state.slot + 1)

    def _ran_out(self, when: str) -> str:
        return f"Rank {self._rank} ran out of memory on {self._ops.device} {when}"

    def _explaining(self, when: str, remedy: str) -> AbstractContextManager[None]:
        return explaining(self._ran_out(when), remedy)
