"""Fits a model onto devices, from its metadata alone: who holds which layers, and how much KV cache is left."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.memory import MemoryPlan, Workload, plan_memory
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, Numerics, Placement
from nybble_server.engine.scheduler import Policy

_USEFUL_CONTEXT = 8192  # another GPU is taken rather than cut the context below this
_MOST_GPUS_SUGGESTED = 16
# A GPU's KV cache is taken whole at the start, but a CPU's would grow until it filled the machine.
_CPU_PREFIX_CACHE_TOKENS = 16384
# A CPU's matmuls are near their full speed with this many tokens, and more only keep the streams waiting.
_CPU_PROMPT_TOKENS_BESIDE_STREAMS = 128
# See Policy.token_cost. The CPU's is from `benchmarks/engine.py steps` on 2 AVX2 cores; the GPU's is a guess.
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.7, 0.04


class NoRoomError(NybbleError):
    pass


def place(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, tensor_size: int, usable_bytes: Sequence[int]
) -> Placement:
    """`usable_bytes` has an entry for each rank. A refusal says what would fit."""
    try:
        return _place(checkpoint, config, numerics, tensor_size, usable_bytes)
    except NoRoomError as error:
        # More ranks on one CPU would only share the same memory.
        for count in range(len(usable_bytes) + 1, _MOST_GPUS_SUGGESTED + 1) if numerics.on_gpu else ():
            for size, _ in _fitting(checkpoint, config, numerics, [min(usable_bytes)] * count, fast_link=False):
                flags = f"--tensor-parallel-size {size} --pipeline-parallel-size {count // size}"
                raise NoRoomError(
                    error.cause, f"{error.remedy} It would fit on {count} such GPUs with {flags}."
                ) from None
        raise


def choose_policy(config: EngineConfig, limits: Limits, numerics: Numerics) -> Policy:
    kept_tokens = config.prefix_cache_tokens or (None if numerics.on_gpu else _CPU_PREFIX_CACHE_TOKENS)
    is_whole = numerics.on_gpu or config.max_num_batched_tokens
    return Policy(
        prefix_caching=config.enable_prefix_caching,
        num_kept_blocks=ceil_div(kept_tokens, KV_BLOCK) if kept_tokens else limits.num_blocks,
        max_prompt_tokens_beside_streams=limits.max_tokens_per_step if is_whole else _CPU_PROMPT_TOKENS_BESIDE_STREAMS,
        max_draft_tokens=config.num_speculative_tokens,
        token_cost=_GPU_TOKEN_COST if numerics.on_gpu else _CPU_TOKEN_COST,
    )


def choose_gpus(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, usable_bytes: Sequence[int], *, fast_link: bool
) -> tuple[list[int], int]:
    """The fewest GPUs that fit, emptiest first, and their tensor size.

    Tensor ranks talk twice in every layer and stages once a step, so a slow link gets stages.
    """
    emptiest = sorted(range(len(usable_bytes)), key=lambda gpu: -usable_bytes[gpu])
    wanted = config.max_model_len or min(checkpoint.spec.max_position_embeddings, _USEFUL_CONTEXT)
    longest, choice = 0, (emptiest[:1], 1)  # if nothing fits, `place` explains why
    for gpus in (emptiest[:count] for count in range(1, len(emptiest) + 1)):
        for size, placement in _fitting(
            checkpoint, config, numerics, [usable_bytes[g] for g in gpus], fast_link=fast_link
        ):
            if placement.limits.max_model_len >= wanted:
                return gpus, size
            if placement.limits.max_model_len > longest:
                longest, choice = placement.limits.max_model_len, (gpus, size)
    return choice


def _fitting(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, usable_bytes: Sequence[int], *, fast_link: bool
) -> Iterator[tuple[int, Placement]]:
    """Each tensor size at which all these devices hold the model, best first."""
    count = len(usable_bytes)
    for size in sorted((size for size in range(1, count + 1) if count % size == 0), reverse=fast_link):
        with contextlib.suppress(NybbleError):
            placement = _place(checkpoint, config, numerics, size, usable_bytes)
            yield size, placement


def _within(plan: MemoryPlan, most_bytes: int, max_model_len: int | None) -> MemoryPlan:
    block_bytes = max(rank.kv_block_bytes for rank in plan.ranks)
    num_blocks, num_needed = most_bytes // block_bytes, ceil_div(max_model_len or 1, KV_BLOCK)
    if num_blocks < num_needed:
        shorter = f", or pass --max-model-len {num_blocks * KV_BLOCK} or less" if num_blocks else ""
        raise NybbleError(
            f"--kv-cache-memory-bytes {most_bytes} holds {num_blocks * KV_BLOCK} tokens, less than one context.",
            f"Raise it to {num_needed * block_bytes}{shorter}.",
        )
    length = min(plan.max_model_len, num_blocks * KV_BLOCK)
    return dataclasses.replace(plan, num_blocks=min(plan.num_blocks, num_blocks), max_model_len=length)


def _place(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, tensor_size: int, usable_bytes: Sequence[int]
) -> Placement:
    workload = Workload(
        on_gpu=numerics.on_gpu,
        activation_bytes=numerics.activation_bytes,
        kv_bytes=1 if config.compute.kv_cache_dtype == "int8" else numerics.kv_bytes,
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
    )
    plan = plan_memory(checkpoint, workload, tensor_size, usable_bytes)
    for index, rank in enumerate(plan.ranks):
        if rank.spare_bytes < rank.kv_block_bytes:
            where = f" on rank {index}" if len(usable_bytes) > 1 else ""
            raise NoRoomError(
                f"The model does not fit{where}: its weights take {format_bytes(rank.weights_bytes)} and a step needs "
                f"{format_bytes(rank.working_bytes + rank.kv_block_bytes)} more, but only "
                f"{format_bytes(rank.usable_bytes)} may be used.",
                f"Use fewer bits ({'--bits 4' if checkpoint.format == 'dense' else 'nybble quantize --bits'}), "
                "lower --max-num-seqs, raise --gpu-memory-utilization, or free some memory.",
            )

    if (most_bytes := config.kv_cache_memory_bytes) is not None:
        plan = _within(plan, most_bytes, config.max_model_len)
    blocks_per_seq = ceil_div(plan.max_model_len, KV_BLOCK)
    if not plan.fits:
        _, block = min((r.spare_bytes // r.kv_block_bytes, r.kv_block_bytes) for r in plan.ranks if r.kv_block_bytes)
        raise NoRoomError(
            f"A {plan.max_model_len}-token context needs {format_bytes(blocks_per_seq * block)} of KV cache, "
            f"but {format_bytes(plan.num_blocks * block)} is left beside the weights.",
            f"Pass --max-model-len {plan.kv_tokens} or less.",
        )
    limits = Limits(
        max_model_len=plan.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_tokens_per_step=workload.max_tokens_per_step,
        max_logits_per_step=workload.max_logits_per_step,
        num_blocks=min(plan.num_blocks, config.max_num_seqs * blocks_per_seq),
        block_size=KV_BLOCK,
        max_plans_in_flight=len(usable_bytes) // tensor_size,
    )
    return Placement(tensor_size=tensor_size, boundaries=plan.boundaries, limits=limits)
