"""What `inspect` reports of the devices that would serve a checkpoint."""

from typing import Any

from nybble_kernels.batch import KV_BLOCK
from nybble_model.architecture.spec import ModelSpec
from nybble_model.errors import NybbleError
from nybble_model.planning.devices import parse_devices, usable_on
from nybble_model.planning.kv_cache import KVBudget, usual_kv_bytes
from nybble_model.planning.memory import MemoryPlan, Workload, plan_memory
from nybble_model.planning.sharding import check_split
from nybble_model.planning.sizes import SizedModel
from nybble_model.planning.slots import count_slots
from nybble_server.config import EngineConfig

_UNLIMITED = 1 << 60


def describe_plan(
    model: SizedModel, serving: EngineConfig, device_memory: str | None, *, on_gpu: bool
) -> dict[str, Any]:
    """The memory plan as plain data. With no `device_memory`, whatever depends on a device's size is None."""
    spec = model.layout.spec
    sizes = [] if device_memory is None else parse_devices("--device-memory", device_memory)
    num_stages = serving.pipeline_parallel_size
    tensor_size = serving.tensor_parallel_size or max(1, len(sizes) // (num_stages or 1))
    num_stages = num_stages or max(1, len(sizes) // tensor_size)
    check_split(spec, tensor_size, num_stages)
    if len(sizes) not in (0, 1, tensor_size * num_stages):
        raise NybbleError(
            f"--device-memory gives {len(sizes)} devices, which the parallel sizes do not multiply to.",
            "Make --tensor-parallel-size times --pipeline-parallel-size equal that, or give one device's size.",
        )
    usable = usable_on(sizes[0], serving.gpu_memory_utilization, on_gpu=on_gpu) if sizes else _UNLIMITED
    workload = Workload(
        on_gpu=on_gpu,
        activation_bytes=2 if on_gpu else 4,
        kv_bytes=1 if serving.compute.kv_cache_dtype == "int8" else usual_kv_bytes(spec, on_gpu=on_gpu),
        max_model_len=serving.max_model_len,
        max_num_seqs=serving.max_num_seqs,
    )
    serving.check_suits(spec)
    plan = plan_memory(model, workload, tensor_size, [usable] * (tensor_size * num_stages))
    wanted = serving.max_model_len or spec.max_position_embeddings
    kv = plan.kv
    slots = None
    if spec.is_recurrent:
        slots = count_slots(
            kv, serving.max_model_len, wanted, serving.max_num_seqs, serving.num_snapshots, on_gpu=on_gpu
        )
        kv = kv.with_slots(slots.num_running + slots.num_snapshots)
    longest = kv.longest_context(wanted)
    context = serving.max_model_len or longest or wanted
    fits = longest >= context
    kv_tokens = _room_in_tokens(kv, context, serving.max_num_seqs) if fits else longest
    return {
        "device": "cuda" if on_gpu else "cpu",
        "tensor_parallel_size": tensor_size,
        "pipeline_parallel_size": num_stages,
        "device_bytes": sizes[0] if sizes else None,
        "usable_bytes": usable if sizes else None,
        "max_model_len": context,
        "kv_tokens": kv_tokens if sizes else None,
        "kv_window": spec.cache_groups[0].window,
        "state_slots": slots._asdict() if slots and sizes else None,
        "fits": fits if sizes else None,
        "ranks": [_describe_rank(spec, plan, index, context, is_sized=bool(sizes)) for index in range(len(plan.ranks))],
    }


def _room_in_tokens(kv: KVBudget, context: int, max_num_seqs: int) -> int:
    """What the pool of the layers that see furthest could hold, even beyond a context for every sequence."""
    sizes = kv.pool_sizes(context, max_num_seqs)
    return kv.grow(sizes, [_UNLIMITED, *sizes[1:]])[0] * KV_BLOCK


def _describe_rank(spec: ModelSpec, plan: MemoryPlan, index: int, context: int, *, is_sized: bool) -> dict[str, Any]:
    rank = plan.ranks[index]
    shard = rank.shard
    num_heads = 0
    for layer in spec.layers:
        for state in layer.states:
            query_heads, _ = state.heads.heads(shard.rank.size, shard.rank.index)
            num_heads = max(num_heads, len(query_heads))
    return {
        "first_layer": shard.layers.start,
        "num_layers": len(shard.layers),
        "num_heads": num_heads,
        "weights_bytes": rank.weights_bytes,
        "working_bytes": rank.working_bytes,
        "kv_bytes_per_context": plan.kv.with_slots(0).nbytes(index, plan.kv.blocks_for(context)),
        "state_bytes_per_sequence": plan.kv.slot_bytes[index],
        "kv_room_bytes": rank.spare_bytes if is_sized else None,
    }
