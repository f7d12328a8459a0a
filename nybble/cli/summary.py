"""What `inspect` returns, as text."""

from collections import Counter
from typing import Any

from nybble_model.errors import format_bytes
from nybble_quantize.quality.summary_lines import record_lines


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
