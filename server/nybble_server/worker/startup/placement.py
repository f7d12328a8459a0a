"""Fits a model onto devices, from its metadata: who holds which layers, and how much KV cache is left."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.adapters import AdapterRoom
from nybble_model.planning.kv_cache import PREFIX_CACHE_BLOCKS, KVBudget, blocks_needed
from nybble_model.planning.memory import MemoryPlan, Workload, kv_budget, plan_memory
from nybble_model.planning.paging import leaving_room_for_experts, with_one_tokens_experts
from nybble_model.planning.slots import count_slots
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, Numerics, Placement, PoolSize, StateSlots
from nybble_server.engine.scheduler import Policy
from nybble_server.worker.draft_weights import open_drafter
from nybble_server.worker.startup.mapping import choose_mapping, could_page, log_paging

log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 8192  # another GPU is taken rather than cut the context below this
_USUAL_LENGTH = 2048  # and rather than hold fewer than --max-num-seqs sequences of this many tokens
_MOST_GPUS_SUGGESTED = 16
# A CPU's matmuls are near their full speed with this many tokens, and more only keep the streams waiting.
_CPU_PROMPT_TOKENS_BESIDE_STREAMS = 128
# See Policy.token_cost. The CPU's is from `benchmarks/engine.py steps` on 2 AVX2 cores; the GPU's is a guess.
_CPU_TOKEN_COST = 0.7
_GPU_TOKEN_COST = 0.04


class NoRoomError(NybbleError):
    """The devices have too little memory for the model and one context."""


def place(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, tensor_size: int, usable_bytes: Sequence[int]
) -> Placement:
    """Split the model over ranks with `usable_bytes` each, and size the KV cache. A refusal says what would fit."""
    config.check_suits(checkpoint.spec)
    try:
        return _place(checkpoint, config, numerics, tensor_size, usable_bytes)
    except NoRoomError as error:
        if could_page(checkpoint, numerics):
            if config.weight_cache != "off":
                return _place(checkpoint, config, numerics, tensor_size, usable_bytes, pages_experts=True)
            remedy = f"{error.remedy} Without --weight-cache off, some experts could stay on disk."
            raise NoRoomError(error.cause, remedy) from None
        if not numerics.on_gpu:  # more ranks on one CPU would only share the same memory
            raise
        for count in range(len(usable_bytes) + 1, _MOST_GPUS_SUGGESTED + 1):
            for placement in _fitting(checkpoint, config, numerics, [min(usable_bytes)] * count, fast_link=False):
                size = placement.tensor_size
                flags = f"--tensor-parallel-size {size} --pipeline-parallel-size {count // size}"
                remedy = f"{error.remedy} It would fit on {count} such GPUs with {flags}."
                raise NoRoomError(error.cause, remedy) from None
        raise


def fit_to_room(
    checkpoint: Checkpoint,
    config: EngineConfig,
    numerics: Numerics,
    placement: Placement,
    room_bytes: Sequence[int | None],
) -> Limits:
    """The placement's limits, with the KV cache sized from the room that each rank has measured, if they have."""
    measured = [room for room in room_bytes if room is not None]
    if not measured:
        return placement.limits
    workload = _workload(checkpoint, config, numerics)
    kv = kv_budget(checkpoint.spec, workload, placement.tensor_size, placement.boundaries, measured)
    for rank, room in enumerate(measured):
        missing_bytes = kv.nbytes(rank, kv.blocks_for(1)) - room
        if missing_bytes > 0:
            raise NoRoomError(
                f"The model does not fit on rank {rank}: after its weights and a step of "
                f"{workload.max_tokens_per_step} tokens, it lacks {format_bytes(missing_bytes)} for any KV cache.",
                "Lower --max-num-batched-tokens or --max-num-seqs, raise --gpu-memory-utilization, use fewer bits, "
                "or free some memory.",
            )
    # The context cannot grow, since the trial's buffers were made for the planned one.
    return _limits(config, workload, kv, placement.limits.max_model_len, placement.limits.max_plans_in_flight)


def planned_room(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, placement: Placement, usable_bytes: Sequence[int]
) -> list[int]:
    """The bytes that a placement leaves each rank for a KV cache in that precision."""
    plan = plan_memory(checkpoint, _workload(checkpoint, config, numerics), placement.tensor_size, usable_bytes)
    pages_experts = placement.mapping is not None and placement.mapping.pages_experts
    return list((_paged_kv(plan, checkpoint, config) if pages_experts else plan.kv).room_bytes)


def choose_policy(config: EngineConfig, limits: Limits, numerics: Numerics) -> Policy:
    """The scheduler's policy, with the defaults that suit the device."""
    if config.prefix_cache_tokens:
        num_kept_blocks = ceil_div(config.prefix_cache_tokens, KV_BLOCK)
        if num_kept_blocks > limits.num_blocks:
            log.warning(
                "--prefix-cache-tokens is %d, but the KV cache has room for %d tokens, so it keeps at most those.",
                config.prefix_cache_tokens,
                limits.num_blocks * limits.block_size,
            )
    elif numerics.on_gpu:
        num_kept_blocks = max(pool.num_blocks for pool in limits.pools)
    else:  # a GPU's KV cache is taken whole at the start, but a CPU's would grow until it filled the machine
        num_kept_blocks = PREFIX_CACHE_BLOCKS
    max_prompt_tokens = _CPU_PROMPT_TOKENS_BESIDE_STREAMS
    if numerics.on_gpu or config.max_num_batched_tokens:
        max_prompt_tokens = limits.max_tokens_per_step
    return Policy(
        prefix_caching=config.enable_prefix_caching,
        num_kept_blocks=num_kept_blocks,
        max_prompt_tokens_beside_streams=max_prompt_tokens,
        max_draft_tokens=config.max_draft_tokens,
        token_cost=_GPU_TOKEN_COST if numerics.on_gpu else _CPU_TOKEN_COST,
    )


def choose_gpus(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, usable_bytes: Sequence[int], *, fast_link: bool
) -> tuple[list[int], int]:
    """The fewest GPUs that hold the model, its context and a full batch, emptiest first, and their tensor size.

    Tensor ranks talk twice in every layer and stages once a step, so a slow link gets stages.
    """
    emptiest = sorted(range(len(usable_bytes)), key=lambda gpu: -usable_bytes[gpu])
    wanted_context = config.max_model_len or min(checkpoint.spec.max_position_embeddings, _USEFUL_CONTEXT)
    best = (0, False, 0.0)  # the context comes first, then a split that suits the link, and then the batch
    choice = (emptiest[:1], 1)  # if nothing fits, `place` explains why
    for count in range(1, len(emptiest) + 1):
        gpus = emptiest[:count]
        room = [usable_bytes[gpu] for gpu in gpus]
        for index, placement in enumerate(_fitting(checkpoint, config, numerics, room, fast_link=fast_link)):
            limits = placement.limits
            suits_link = index == 0
            held = (min(limits.max_model_len, wanted_context), suits_link, _share_of_batch(checkpoint, limits))
            if held == (wanted_context, True, 1):
                return gpus, placement.tensor_size
            if held > best:
                best = held
                choice = (gpus, placement.tensor_size)
    return choice


def _share_of_batch(checkpoint: Checkpoint, limits: Limits) -> float:
    """How much the KV cache holds of a full batch of sequences of a usual length, up to 1."""
    length = min(limits.max_model_len, _USUAL_LENGTH)
    num_tokens_in_flight = limits.max_plans_in_flight * limits.max_tokens_per_step
    shares = [limits.max_running / limits.max_num_seqs]
    for pool, group in zip(limits.pools, checkpoint.spec.cache_groups, strict=True):
        shares.append(pool.num_blocks / blocks_needed(group, length, limits.max_num_seqs, num_tokens_in_flight))
    return min(shares)


def _fitting(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, usable_bytes: Sequence[int], *, fast_link: bool
) -> Iterator[Placement]:
    """A placement for each tensor size at which all these devices hold the model, best first."""
    count = len(usable_bytes)
    tensor_sizes = [size for size in range(1, count + 1) if count % size == 0]
    for size in sorted(tensor_sizes, reverse=fast_link):
        with contextlib.suppress(NybbleError):
            yield _place(checkpoint, config, numerics, size, usable_bytes)


def _place(
    checkpoint: Checkpoint,
    config: EngineConfig,
    numerics: Numerics,
    tensor_size: int,
    usable_bytes: Sequence[int],
    *,
    pages_experts: bool = False,
) -> Placement:
    workload = _workload(checkpoint, config, numerics)
    plan = plan_memory(checkpoint, workload, tensor_size, usable_bytes)
    mapping = choose_mapping(config, numerics, plan, pages_experts=pages_experts)
    if pages_experts:
        kv = _paged_kv(plan, checkpoint, config)
    else:
        _check_weights_fit(plan, checkpoint, "its weights")
        kv = plan.kv
    num_stages = len(usable_bytes) // tensor_size
    limits = _limits(config, workload, kv, checkpoint.spec.max_position_embeddings, num_stages)
    if pages_experts:
        log_paging(checkpoint, plan, limits)
    return Placement(
        tensor_size=tensor_size, boundaries=plan.boundaries, limits=limits, embedder=config.embedder, mapping=mapping
    )


def _paged_kv(plan: MemoryPlan, checkpoint: Checkpoint, config: EngineConfig) -> KVBudget:
    """The KV cache's budget where experts may stay on disk."""
    least = with_one_tokens_experts(plan, checkpoint)
    _check_weights_fit(least, checkpoint, "even with experts left on disk, the weights that one token reads")
    if config.kv_cache_memory_bytes is not None:
        return least.kv
    return leaving_room_for_experts(least.kv, config.max_model_len or 1)


def _workload(checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics) -> Workload:
    return Workload(
        on_gpu=numerics.on_gpu,
        adapters=AdapterRoom(config.lora.max_loras, config.lora.max_lora_rank) if config.lora.enable_lora else None,
        activation_bytes=numerics.activation_bytes,
        kv_bytes=1 if config.compute.kv_cache_dtype == "int8" else numerics.kv_bytes,
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_drafts=config.max_draft_tokens,
        drafter=open_drafter(checkpoint, config.speculative_config),
    )


def _limits(config: EngineConfig, workload: Workload, kv: KVBudget, longest: int, num_stages: int) -> Limits:
    """Without --max-model-len, the context is what fits, up to `longest`."""
    if config.kv_cache_memory_bytes is not None:
        kv = _capped(kv, config.kv_cache_memory_bytes, config.max_model_len)
    states = None
    if any(kv.slot_bytes):
        _check_context_fits(kv, config.max_model_len or 1)
        states = _state_slots(config, workload, kv, longest)
        kv = kv.with_slots(states.num_slots)
    length = config.max_model_len or kv.longest_context(longest)
    _check_context_fits(kv, length)

    pool_sizes = kv.pool_sizes(length, config.max_num_seqs)
    return Limits(
        max_model_len=length,
        max_num_seqs=config.max_num_seqs,
        max_tokens_per_step=workload.max_tokens_per_step,
        max_logits_per_step=workload.max_logits_per_step,
        pools=[PoolSize(size, group.window) for size, group in zip(pool_sizes, kv.groups, strict=True)],
        block_size=KV_BLOCK,
        max_loras=workload.adapters.num_slots if workload.adapters else 0,
        max_lora_rank=workload.adapters.max_rank if workload.adapters else 0,
        max_plans_in_flight=num_stages,
        states=states,
    )


def _state_slots(config: EngineConfig, workload: Workload, kv: KVBudget, longest: int) -> StateSlots:
    """The slots of recurrent state, given that one sequence fits."""
    most_snapshots = kv.slots_beside(kv.blocks_for(config.max_model_len or 1)) - 1
    if config.num_snapshots is not None and config.num_snapshots > most_snapshots:
        raise NoRoomError(
            f"--prefix-cache-snapshots {config.num_snapshots} leaves no room for a sequence: "
            f"each takes {format_bytes(max(kv.slot_bytes))}.",
            f"Use {most_snapshots} or less.",
        )
    counts = count_slots(
        kv, config.max_model_len, longest, config.max_num_seqs, config.num_snapshots, on_gpu=workload.on_gpu
    )
    return StateSlots(
        num_running=counts.num_running, num_snapshots=counts.num_snapshots, max_drafts=workload.max_drafts
    )


def _check_weights_fit(plan: MemoryPlan, checkpoint: Checkpoint, weights: str) -> None:
    for index, rank in enumerate(plan.ranks):
        least_kv_bytes = plan.kv.nbytes(index, plan.kv.blocks_for(1))
        if rank.spare_bytes >= least_kv_bytes:
            continue
        where = f" on rank {index}" if len(plan.ranks) > 1 else ""
        if rank.spare_bytes + rank.adapter_bytes >= least_kv_bytes:
            raise NoRoomError(
                f"The slots for LoRA adapters take {format_bytes(rank.adapter_bytes)}{where}, "
                f"but {format_bytes(rank.spare_bytes + rank.adapter_bytes - least_kv_bytes)} is left for them.",
                "Lower --max-loras or --max-lora-rank, or free some memory.",
            )
        fewer_bits = "--bits 4" if checkpoint.source.quantization.can_be_source else "nybble quantize --bits"
        drafter = f", the drafter {format_bytes(rank.draft_bytes)}," if rank.draft_bytes else ""
        raise NoRoomError(
            f"The model does not fit{where}: {weights} take {format_bytes(rank.weights_bytes)}{drafter} "
            f"and a step needs {format_bytes(rank.working_bytes + least_kv_bytes)} more, but only "
            f"{format_bytes(rank.usable_bytes)} may be used.",
            f"Use fewer bits ({fewer_bits}), "
            "lower --max-num-seqs, raise --gpu-memory-utilization, or free some memory.",
        )


def _capped(kv: KVBudget, most_bytes: int, max_model_len: int | None) -> KVBudget:
    """The budget under --kv-cache-memory-bytes."""
    ranks = range(len(kv.room_bytes))
    length = max_model_len or 1
    needed_bytes = max(kv.nbytes(rank, kv.blocks_for(length)) for rank in ranks)
    if needed_bytes > most_bytes:
        longest = dataclasses.replace(kv, room_bytes=[most_bytes for _ in ranks]).longest_context(length)
        shorter = f", or pass --max-model-len {longest} or less" if longest else ""
        raise NybbleError(
            f"--kv-cache-memory-bytes {most_bytes} holds {longest} tokens, less than one context.",
            f"Raise it to {needed_bytes}{shorter}.",
        )
    return dataclasses.replace(kv, room_bytes=[min(room, most_bytes) for room in kv.room_bytes])


def _check_context_fits(kv: KVBudget, length: int) -> None:
    for rank, room_bytes in enumerate(kv.room_bytes):
        needed_bytes = kv.nbytes(rank, kv.blocks_for(length))
        if needed_bytes > room_bytes:
            raise NoRoomError(
                f"A {length}-token context needs {format_bytes(needed_bytes)} of KV cache, "
                f"but {format_bytes(room_bytes)} is left beside the weights.",
                f"Pass --max-model-len {kv.longest_context(length)} or less.",
            )
