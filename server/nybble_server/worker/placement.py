"""Fits a model onto devices, from its metadata alone: who holds which layers, and how much KV cache is left."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.sharding import Shard, balance_stages, check_split, make_shard, weight_sizes
from nybble_model.spec import ModelSpec
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, Numerics

_USEFUL_CONTEXT = 8192  # another GPU is taken rather than cut the context below this
_MOST_GPUS_SUGGESTED = 16


class Placement(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    tensor_size: int
    boundaries: list[int]  # of the stages' layers
    limits: Limits


class NoRoomError(NybbleError):
    pass


def kv_bytes_per_token(spec: ModelSpec, shard: Shard, element_bytes: int) -> int:
    padded_head_dim = ceil_div(spec.head_dim, 16) * 16
    return 2 * len(shard.layers) * len(shard.kv_heads) * padded_head_dim * element_bytes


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


def _place(
    checkpoint: Checkpoint, config: EngineConfig, numerics: Numerics, tensor_size: int, usable_bytes: Sequence[int]
) -> Placement:
    spec, num_stages = checkpoint.spec, len(usable_bytes) // tensor_size
    check_split(spec, tensor_size, num_stages)
    if (config.max_model_len or 0) > spec.max_position_embeddings:
        cause = f"--max-model-len {config.max_model_len} is more than the model's context."
        raise NybbleError(cause, f"Use {spec.max_position_embeddings} or less.")
    parts = (make_shard(checkpoint, tensor_size, [0, spec.num_layers], part) for part in range(tensor_size))
    sizes = [weight_sizes(checkpoint, shard, numerics.activation_bytes) for shard in parts]
    boundaries = balance_stages(sizes, usable_bytes)

    # Past a few hundred tokens a CPU gains no speed, and running streams only wait longer for their step.
    max_tokens = config.max_num_batched_tokens or max(config.max_num_seqs, 2048 if numerics.on_gpu else 512)
    max_logits = min(max_tokens, max(config.max_num_seqs, 64))
    rooms = []  # for each rank with layers: how many blocks fit, and the bytes of one
    for rank, usable in enumerate(usable_bytes):
        shard = make_shard(checkpoint, tensor_size, boundaries, rank)
        ends = {"has_embedding": shard.has_embedding, "has_head": shard.has_head}
        weights = sizes[rank % tensor_size].of(shard.layers.start, shard.layers.stop, **ends)
        # One block's activations with their temporaries; logits, log-probabilities and on a GPU a sort of them.
        working = numerics.activation_bytes * max_tokens * (6 * len(shard.mlp) + 12 * spec.hidden_size)
        working += shard.has_head * (48 if numerics.on_gpu else 12) * max_logits * spec.vocab_size
        block = KV_BLOCK * kv_bytes_per_token(spec, shard, numerics.kv_bytes)
        if weights + working + block > usable:
            where = f" on rank {rank}" if len(usable_bytes) > 1 else ""
            raise NoRoomError(
                f"The model does not fit{where}: its weights take {format_bytes(weights)} and a step needs "
                f"{format_bytes(working + block)} more, but only {format_bytes(usable)} may be used.",
                f"Use fewer bits ({'--bits 4' if checkpoint.format == 'dense' else 'nybble quantize --bits'}), "
                "lower --max-num-seqs, raise --gpu-memory-utilization, or free some memory.",
            )
        if block:
            rooms.append(((usable - weights - working) // block, block))

    num_fit, block = min(rooms)
    max_model_len = config.max_model_len or min(spec.max_position_embeddings, num_fit * KV_BLOCK)
    blocks_per_seq = ceil_div(max_model_len, KV_BLOCK)
    if blocks_per_seq > num_fit:
        raise NoRoomError(
            f"A {max_model_len}-token context needs {format_bytes(blocks_per_seq * block)} of KV cache, "
            f"but {format_bytes(num_fit * block)} is left beside the weights.",
            f"Pass --max-model-len {num_fit * KV_BLOCK} or less.",
        )
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_tokens_per_step=max_tokens,
        max_logits_per_step=max_logits,
        num_blocks=min(num_fit, config.max_num_seqs * blocks_per_seq),
        block_size=KV_BLOCK,
        max_plans_in_flight=num_stages,
    )
    return Placement(tensor_size=tensor_size, boundaries=boundaries, limits=limits)
