"""What `inspect` reports."""

import math
from pathlib import Path
from typing import Any, cast

import msgspec

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.checkpoint import Checkpoint
from nybble_model.devices import pick_dtype
from nybble_model.errors import NybbleError
from nybble_model.folder import list_files, weight_candidates
from nybble_model.formats.repack import Grouping, Repacked
from nybble_model.memory import RankMemory, Workload, kv_bytes_per_token, parse_devices, plan_memory, usable_on
from nybble_model.outline import Outline
from nybble_model.sharding import Shard, check_split
from nybble_model.sizes import SizedMatrix
from nybble_server.config import EngineConfig

_UNLIMITED = 1 << 60


def open_model(folder: Path, *, config_only: bool) -> Checkpoint | Outline:
    has_weights = not config_only and weight_candidates(list_files(folder))
    return Checkpoint(folder, quiet=True) if has_weights else Outline(folder)


def summarize(model: Checkpoint | Outline, name: str) -> dict[str, Any]:
    spec = model.spec
    recorded = msgspec.to_builtins(model.manifest) or {}
    errors = recorded.get("cost", {}).pop("errors", {})
    layers = {
        module: {
            **(recorded.get("layers", {}).get(module) or _kind(matrix)),
            "shape": list(matrix.shape),
            "bits_per_weight": 8 * matrix.nbytes / math.prod(matrix.shape),
            "error": errors.get(module),
        }
        for module, matrix in model.matrices.items()
    }
    return {
        "model": name,
        "format": model.format,
        "model_type": model.config["model_type"],
        "num_layers": spec.num_layers,
        "num_parameters": model.num_parameters,
        "max_model_len": spec.max_position_embeddings,
        "bits_per_weight": 8 * model.nbytes / model.num_parameters,
        "memory": {
            "weights_bytes": model.nbytes,
            "kv_bytes_per_token": kv_bytes_per_token(spec, Shard.whole(spec), _kv_bytes(model, on_gpu=False)),
        },
        **dict.fromkeys(("format_version", "source", "recipe", "cost", "evidence")),
        **recorded,
        "warnings": model.notes,
        "layers": layers,
    }


def describe_plan(
    model: Checkpoint | Outline, serving: EngineConfig, device_memory: str | None, *, on_gpu: bool
) -> dict[str, Any]:
    """With no `device_memory`, each device's needs are given, and whatever depends on its size is None."""
    sizes = [] if device_memory is None else parse_devices("--device-memory", device_memory)
    num_stages = serving.pipeline_parallel_size
    tensor_size = serving.tensor_parallel_size or max(1, len(sizes) // (num_stages or 1))
    num_stages = num_stages or max(1, len(sizes) // tensor_size)
    check_split(model.spec, tensor_size, num_stages)
    if len(sizes) not in (0, 1, tensor_size * num_stages):
        raise NybbleError(
            f"--device-memory gives {len(sizes)} devices, which the parallel sizes do not multiply to.",
            "Make --tensor-parallel-size times --pipeline-parallel-size equal that, or give one device's size.",
        )
    usable = usable_on(sizes[0], serving.gpu_memory_utilization, on_gpu=on_gpu) if sizes else _UNLIMITED
    is_int8 = serving.compute.kv_cache_dtype == "int8"
    workload = Workload(
        on_gpu=on_gpu,
        activation_bytes=2 if on_gpu else 4,
        kv_bytes=1 if is_int8 else _kv_bytes(model, on_gpu=on_gpu),
        kv_scale_bytes=4 * is_int8,
        max_model_len=serving.max_model_len,
        max_num_seqs=serving.max_num_seqs,
    )
    plan = plan_memory(model, workload, tensor_size, [usable] * (tensor_size * num_stages))
    context = plan.max_model_len or model.spec.max_position_embeddings

    def of_rank(rank: RankMemory) -> dict[str, Any]:
        return {
            "first_layer": rank.shard.layers.start,
            "num_layers": len(rank.shard.layers),
            "num_heads": len(rank.shard.heads),
            "weights_bytes": rank.weights_bytes,
            "working_bytes": rank.working_bytes,
            "kv_bytes_per_context": ceil_div(context, KV_BLOCK) * rank.kv_block_bytes,
            "kv_room_bytes": rank.spare_bytes if sizes else None,
        }

    return {
        "device": "cuda" if on_gpu else "cpu",
        "tensor_parallel_size": tensor_size,
        "pipeline_parallel_size": num_stages,
        "device_bytes": sizes[0] if sizes else None,
        "usable_bytes": usable if sizes else None,
        "max_model_len": context,
        "kv_tokens": plan.kv_tokens if sizes else None,
        "fits": plan.fits if sizes else None,
        "ranks": [of_rank(rank) for rank in plan.ranks],
    }


def _kv_bytes(model: Checkpoint | Outline, *, on_gpu: bool) -> int:
    return pick_dtype("auto", cast("Checkpoint", model), sixteen_bit=on_gpu).itemsize  # it reads only settings


def _kind(matrix: SizedMatrix) -> dict[str, Any]:
    """Another tool's matrix, under the keys of our manifest."""
    grouping = matrix.grouping if isinstance(matrix, Repacked) else matrix
    if not isinstance(grouping, Grouping):
        return {"type": "dense"}
    return {
        "type": "codebook" if grouping.is_codebook else "affine",
        "bits": grouping.bits,
        "group_size": min(grouping.group_size, grouping.num_stored),
        "has_zeros": grouping.has_zeros,
        "weights_per_code": grouping.weights_per_code,
    }
