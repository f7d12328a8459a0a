"""What `inspect` reports of a checkpoint."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from nybble_kernels.batch import KV_BLOCK
from nybble_model.architecture.experts import experts_of
from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.export.gguf.matrices import WRITTEN_TYPES
from nybble_model.formats.gguf import LazyBlocks, weight_format
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.repack import Repacked
from nybble_model.formats.save_pretrained import saved_records
from nybble_model.outline import Outline
from nybble_model.planning.kv_cache import blocks_needed, kv_bytes_per_token, slot_bytes, usual_kv_bytes
from nybble_model.planning.memory import Workload
from nybble_model.planning.sharding import Shard
from nybble_model.planning.sizes import SizedMatrix
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.folder import list_files, weight_candidates
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.storage.manifest import QUANT_METHOD
from nybble_model.storage.origin import read_gguf_origin
from nybble_quantize.job.forecast import Forecast
from nybble_quantize.job.source import rounding_notes


def open_model(folder: Path, *, config_only: bool) -> Checkpoint | Outline:
    """The model in a folder: with its weights if they are there and wanted, and otherwise from its settings."""
    if is_gguf(folder):  # only its header is read in any case
        return Checkpoint(folder, quiet=True)
    has_weights = not config_only and weight_candidates(list_files(folder))
    if not has_weights:
        return Outline(folder)
    checkpoint = Checkpoint(folder, quiet=True)
    if checkpoint.manifest is not None:
        try:
            check_files(folder, checkpoint.manifest)
        except NybbleError as error:  # describing it is still of use
            checkpoint.notes.append(str(error))
    return checkpoint


def summarize(model: Checkpoint | Outline, name: str) -> dict[str, Any]:
    """The model's sizes, formats and recorded quality, as plain data."""
    spec = model.spec
    recorded = msgspec.to_builtins(model.manifest) or _recorded_in_gguf(model)
    errors = recorded.get("cost", {}).pop("errors", {})
    settings = model.config.get("quantization_config") or {}
    records = recorded.get("layers") or msgspec.to_builtins(saved_records(settings, model.layout))
    layers = {
        module: {
            **(records.get(module) or _kind(matrix)),
            "shape": list(matrix.shape),
            "bits_per_weight": 8 * matrix.nbytes / math.prod(matrix.shape),
            "error": errors.get(module),
        }
        for module, matrix in model.matrices.items()
    }
    if model.manifest is not None and model.manifest.recipe.target == "gguf":
        _name_block_types(layers)
    return {
        "model": name,
        "format": model.format,
        "model_type": model.config["model_type"],
        "num_layers": spec.num_layers,
        "num_parameters": model.num_parameters,
        "num_active_parameters": model.num_parameters - spec.num_idle_parameters,
        "experts": _expert_counts(spec),
        "max_model_len": spec.max_position_embeddings,
        "bits_per_weight": 8 * model.nbytes / model.num_parameters,
        "memory": {"weights_bytes": model.nbytes, **_kv_sizes(spec)},
        **dict.fromkeys(("format_version", "source", "recipe", "cost", "evidence", "quantizer")),
        **recorded,
        "warnings": [*model.notes, *_draft_head_notes(model)],
        "layers": layers,
    }


def summarize_forecast(model: Checkpoint | Outline, name: str, forecast: Forecast) -> dict[str, Any]:
    """The summary of the checkpoint that `quantize` would make of a model, with the quantizer's memory."""
    summary = summarize(model, name)
    for module, layer in summary["layers"].items():
        scheme = forecast.schemes.get(module)
        summary["layers"][module] = {
            **({"type": "dense"} if scheme is None else asdict(scheme)),
            "shape": layer["shape"],
            "bits_per_weight": 8 * forecast.sizes.matrices[module].nbytes / math.prod(layer["shape"]),
            "error": None,
        }
    recipe = forecast.recipe
    if recipe.target == "gguf":
        _name_block_types(summary["layers"])
    notes = ["This is a forecast. Nothing was quantized.", *rounding_notes(model.source.quantization)]
    if recipe.allocation != "uniform":
        notes.append("quantize will share about the same bytes out differently, by each matrix's sensitivity.")
    return summary | {
        "format": QUANT_METHOD,
        "bits_per_weight": 8 * forecast.nbytes / model.num_parameters,
        "memory": summary["memory"] | {"weights_bytes": forecast.nbytes, "original_weights_bytes": model.nbytes},
        "quantizer": {
            "method": recipe.method,
            "bits": recipe.bits,
            "num_calibration_tokens": (recipe.samples or 0) * (recipe.seq_len or 0),
            "cpu_bytes": forecast.cpu_bytes,
            "gpu_bytes": forecast.gpu_bytes,
            "gpu_host_bytes": forecast.gpu_host_bytes,
        },
        "warnings": [*notes, *summary["warnings"]],
    }


def _draft_head_notes(model: Checkpoint | Outline) -> list[str]:
    """The size of a multi-token-prediction head, if the files hold one."""
    try:
        head = model.open_draft_head() if isinstance(model, Checkpoint) else None
    except NybbleError as error:
        return [f"The multi-token-prediction head cannot be used. {error.cause}"]
    if head is None:
        return []
    nbytes = sum(head.matrices[module].nbytes for module in (*head.layout.unquantized, *head.layout.matrices(0)))
    return [
        f"The files also hold a multi-token-prediction head of {format_bytes(nbytes)}, which these figures leave out. "
        "Only --speculative-config with the method mtp loads it."
    ]


def _name_block_types(layers: dict[str, dict[str, Any]]) -> None:
    """Add GGUF's name for the format of each packed matrix."""
    for name, block_type in WRITTEN_TYPES.items():
        own = weight_format(block_type)
        for layer in layers.values():
            fields = layer["type"], layer.get("bits"), layer.get("has_zeros", False)
            if fields == (own.type, own.bits, own.has_zeros):
                layer["block_type"] = name


def _recorded_in_gguf(model: Checkpoint | Outline) -> dict[str, Any]:
    """How the model was quantized, if it is a GGUF file that nybble made."""
    origin = read_gguf_origin(model.source.path) if model.format == "gguf" else None
    if origin is None or origin.recipe is None:
        return {}
    return {key: msgspec.to_builtins(getattr(origin, key)) for key in ("source", "recipe", "cost", "evidence")}


def _expert_counts(spec: ModelSpec) -> dict[str, int] | None:
    routers = [experts.router for layer in spec.layers for experts in experts_of(layer)]
    if not routers:
        return None
    return {"num_layers": len(routers), "per_layer": routers[0].num_experts, "per_token": routers[0].top_k}


def _kv_sizes(spec: ModelSpec) -> dict[str, int]:
    """A full context takes less than its tokens' sum where layers have a sliding window."""
    by_group = kv_bytes_per_token(spec, Shard.whole(spec), usual_kv_bytes(spec, on_gpu=False))
    step_tokens = Workload().max_tokens_per_step  # a GPU's, which is more than a CPU's
    context_bytes = 0
    for group, token_bytes in zip(spec.cache_groups, by_group, strict=True):
        num_blocks = blocks_needed(group, spec.max_position_embeddings, num_seqs=1, num_tokens_in_flight=step_tokens)
        context_bytes += num_blocks * KV_BLOCK * token_bytes
    state_bytes = slot_bytes(spec, Shard.whole(spec), Workload().max_drafts)
    return {
        "kv_bytes_per_token": sum(by_group),
        "kv_bytes_per_context": context_bytes,
        "state_bytes_per_sequence": state_bytes,
    }


def _kind(matrix: SizedMatrix) -> dict[str, Any]:
    """Another tool's matrix, under the keys of our manifest."""
    if isinstance(matrix, LazyBlocks):
        return {**asdict(weight_format(matrix.block_type)), "block_type": matrix.block_type.name}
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
