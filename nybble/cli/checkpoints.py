"""`nybble inspect` and `export`."""

import json
from collections import Counter
from typing import Annotated, Any

from typer import Option

from nybble import checkpoints
from nybble.cli import options
from nybble_model.errors import format_bytes
from nybble_quantize.record import record_lines


def inspect(
    model: options.Model,
    as_json: Annotated[bool, Option("--json", help="Print all of it, layer by layer, as JSON.")] = False,
    revision: options.Revision = None,
    config_only: Annotated[bool, Option("--config-only", help="Neither download nor read the weights.")] = False,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Plan the memory of such devices: 24GB, 24GiB or 4x24GB.")
    ] = None,
    device: Annotated[checkpoints.PlannedDevice, Option(help="The kind of device to plan for.")] = "cuda",
    tensor_parallel_size: options.TensorSize = None,
    pipeline_parallel_size: options.PipelineSize = None,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[int, Option(help="Requests that run at once.")] = 64,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    gpu_memory_utilization: Annotated[float, Option(help="The share of each device that may be used.")] = 0.9,
) -> None:
    """Show a checkpoint's format, size, recorded quality and memory needs. MODEL may be a config.json."""
    summary = checkpoints.inspect(
        model,
        revision=revision,
        config_only=config_only,
        device_memory=device_memory,
        device=device,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        kv_cache_dtype=kv_cache_dtype,
        gpu_memory_utilization=gpu_memory_utilization,
    )
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


def export(
    model: options.Model,
    output: options.Output,
    format: Annotated[
        checkpoints.ExportFormat, Option(help="dense is dequantized. The other two keep the codes as they are.")
    ] = "dense",
    dtype: Annotated[
        checkpoints.ExportDtype | None,
        Option(help="Of the weights that are not packed. Default: float32 for dense, which is exact; else as stored."),
    ] = None,
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in a form that other tools open."""
    print(f"Wrote {checkpoints.export(model, output, format=format, dtype=dtype, revision=revision)}")


def print_summary(summary: dict[str, Any]) -> None:
    memory, context = summary["memory"], summary["max_model_len"]
    kinds = Counter(map(_kind, summary["layers"].values()))
    lines = [
        ("Model", f"{summary['model']} ({summary['model_type']}, {summary['num_parameters'] / 1e6:,.1f}M parameters)"),
        ("Format", summary["format"]),
        ("Weights", f"{format_bytes(memory['weights_bytes'])}, {summary['bits_per_weight']:.2f} bits each with scales"),
        ("Matrices", ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common())),
        ("KV cache", f"{format_bytes(context * memory['kv_bytes_per_token'])} for a full context of {context} tokens"),
        *record_lines(summary),
        *(("Note", note) for note in summary["warnings"]),
        *(_plan_lines(summary["plan"], context) if summary["plan"] else []),
    ]
    for label, value in lines:
        print(f"{label:10}{value}")


def _kind(layer: dict[str, Any]) -> str:
    if "bits" not in layer:
        return "dense"
    per_code = layer.get("weights_per_code", 1)
    table = "" if layer["type"] == "affine" else " codebook" + " of pairs" * (per_code == 2)
    return f"{layer['bits'] / per_code:g}-bit{table} in groups of {layer['group_size']}"


def _plan_lines(plan: dict[str, Any], own_context: int) -> list[tuple[str, str]]:
    title = f"tensor size {plan['tensor_parallel_size']}, pipeline size {plan['pipeline_parallel_size']}"
    is_sized, context = plan["device_bytes"] is not None, plan["max_model_len"]
    if is_sized:
        title += f", using {format_bytes(plan['usable_bytes'])} of each device's {format_bytes(plan['device_bytes'])}"
    rows = [["Device", "Layers", "Heads", "Weights", "A step", "KV of a context", "Room for KV" * is_sized]]
    for index, rank in enumerate(plan["ranks"]):
        first, count, room = rank["first_layer"], rank["num_layers"], rank["kv_room_bytes"]
        sizes = [format_bytes(rank[key]) for key in ("weights_bytes", "working_bytes", "kv_bytes_per_context")]
        sizes.append("" if room is None else format_bytes(room) if room >= 0 else f"{format_bytes(-room)} short")
        rows.append([str(index), f"{first}-{first + count - 1}" if count else "none", str(rank["num_heads"]), *sizes])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]

    verdict = f"A context is {context} tokens. Give --device-memory to see whether it fits."
    if plan["fits"]:
        whose = "the model's own" if context == own_context else f"of the model's {own_context}"
        verdict = f"It fits, with a context of {context} tokens ({whose}) and KV room for {plan['kv_tokens']}."
    elif plan["kv_tokens"]:
        verdict = f"A context of {context} tokens does not fit. The longest that does is {plan['kv_tokens']}."
    elif is_sized:
        verdict = "The model does not fit."
    return [("Plan", title), *(("", line) for line in (*table, verdict))]
