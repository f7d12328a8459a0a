"""Decides whether the ranks map their weights from the weight cache."""

import logging

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.memory import MemoryPlan
from nybble_model.planning.paging import expert_bytes
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits, Numerics, WeightMapping

log = logging.getLogger(__name__)

_DEFAULT_CACHE_BYTES = 50_000_000_000


def could_page(checkpoint: Checkpoint, numerics: Numerics) -> bool:
    """Whether the weight cache would let some of the model stay on disk."""
    return numerics.maps_weights and any(site.is_routed for site in checkpoint.spec.sites())


def choose_mapping(
    config: EngineConfig, numerics: Numerics, plan: MemoryPlan, *, pages_experts: bool
) -> WeightMapping | None:
    """None if the weights are to be loaded into memory. `plan` counts all of them.

    `auto` maps only what does not fit, since benchmarks/mapped_decode.py finds a mapping a few percent slower.
    """
    if config.weight_cache != "on" and not pages_experts:
        return None
    if not numerics.maps_weights:
        raise NybbleError(f"The {numerics.backend} back end has no weight cache.", "Leave out --weight-cache on.")
    return WeightMapping(
        pages_experts=pages_experts,
        most_bytes=config.weight_cache_bytes or _DEFAULT_CACHE_BYTES,
        planned_bytes=[rank.weights_bytes for rank in plan.ranks],
    )


def log_paging(checkpoint: Checkpoint, plan: MemoryPlan, limits: Limits) -> None:
    """Say how many of the experts stay in memory when the KV cache is full. `plan` counts all of them."""
    kv = plan.kv if limits.states is None else plan.kv.with_slots(limits.states.num_slots)
    total_bytes = missing_bytes = 0
    for index, rank in enumerate(plan.ranks):
        total_bytes += expert_bytes(checkpoint, rank.shard).total
        missing_bytes += max(0, kv.nbytes(index, [pool.num_blocks for pool in limits.pools]) - rank.spare_bytes)
    log.warning(
        "Beside a full KV cache, memory has room for %s of the %s of experts. "
        "The others are read from the disk when tokens choose them, which is slower.",
        format_bytes(total_bytes - missing_bytes),
        format_bytes(total_bytes),
    )
