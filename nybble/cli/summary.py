"""What `inspect` returns, as text."""

from collections import Counter
from typing import Any

from nybble.display.tables import printable
from nybble_model.errors import format_bytes
from nybble_quantize.quality.summary_lines import record_lines


def print_summary(summary: dict[str, Any]) -> None:
    """Print labelled lines, and the memory plan if there is one."""
    memory = summary["memory"]
    context = summary["max_model_len"]
    kinds = Counter(map(_kind, summary["layers"].values()))
    lines = [
        ("Model", f"{summary['model']} ({summary['model_type']}, {summary['num_parameters'] / 1e6:,.1f}M parameters)"),
        *_expert_lines(summary),
        ("Format", summary["format"]),
        ("Weights", f"{format_bytes(memory['weights_bytes'])}, {summary['bits_per_weight']:.2f} bits each with scales"),
        ("Matrices", ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common())),
        ("KV cache", f"{format_bytes(memory['kv_bytes_per_context'])} for a full context of {context} tokens"),
        *_state_lines(memory["state_bytes_per_sequence"]),
        *record_lines(summary),
        *_quantizer_lines(summary["quantizer"]),
        *(("Note", note) for note in summary["warnings"]),
    ]
    if summary["plan"]:
        lines += _plan_lines(summary["plan"], context)
    for label, value in lines:
        print(f"{label:10}{printable(value)}")


def _state_lines(nbytes: int) -> list[tuple[str, str]]:
    return [("State", f"{format_bytes(nbytes)} of recurrent state for each sequence or snapshot")] if nbytes else []


def _expert_lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    experts = summary["experts"]
    if experts is None:
        return []
    counts = f"{experts['per_layer']} in each of {experts['num_layers']} layers; a token uses {experts['per_token']}"
    return [("Experts", f"{counts}, and {summary['num_active_parameters'] / 1e6:,.1f}M parameters in all")]


def _quantizer_lines(quantizer: dict[str, Any] | None) -> list[tuple[str, str]]:
    if quantizer is None:
        return []
    num_tokens = quantizer["num_calibration_tokens"]
    calibration = f"calibrated on {num_tokens} tokens" if num_tokens else "not calibrated"
    cpu, gpu, gpu_host = (format_bytes(quantizer[key]) for key in ("cpu_bytes", "gpu_bytes", "gpu_host_bytes"))
    return [
        ("Quantizer", f"{quantizer['method']} at --bits {quantizer['bits']:g}, {calibration}"),
        ("", f"needs about {cpu} of RAM on a CPU, or {gpu} on a GPU with {gpu_host} of RAM"),
    ]


def _kind(layer: dict[str, Any]) -> str:
    if "bits" not in layer:
        return "dense"
    if "block_type" in layer:
        return str(layer["block_type"])
    per_code = layer.get("weights_per_code", 1)
    kind = f"{layer['bits'] / per_code:g}-bit"
    if layer["type"] == "codebook":
        kind += " codebook of pairs" if per_code == 2 else " codebook"
    elif layer["type"] == "trellis":
        kind += " trellis"
    return f"{kind} in groups of {layer['group_size']}"


def _plan_lines(plan: dict[str, Any], own_context: int) -> list[tuple[str, str]]:
    title = f"tensor size {plan['tensor_parallel_size']}, pipeline size {plan['pipeline_parallel_size']}"
    header = ["Device", "Layers", "Heads", "Weights", "A step", "KV of a context"]
    sizes = ["weights_bytes", "working_bytes", "kv_bytes_per_context"]
    if any(rank["state_bytes_per_sequence"] for rank in plan["ranks"]):
        header.append("A state")
        sizes.append("state_bytes_per_sequence")
    if plan["device_bytes"] is not None:
        title += f", using {format_bytes(plan['usable_bytes'])} of each device's {format_bytes(plan['device_bytes'])}"
        header.append("Room for KV")
    rows = [header, *(_rank_cells(index, rank, sizes) for index, rank in enumerate(plan["ranks"]))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return [("Plan", title), *(("", line) for line in table), ("", _verdict(plan, own_context))]


def _rank_cells(index: int, rank: dict[str, Any], sizes: list[str]) -> list[str]:
    last_layer = rank["first_layer"] + rank["num_layers"] - 1
    layers = f"{rank['first_layer']}-{last_layer}" if rank["num_layers"] else "none"
    cells = [str(index), layers, str(rank["num_heads"])]
    cells += [format_bytes(rank[key]) for key in sizes]
    room = rank["kv_room_bytes"]
    if room is not None:
        cells.append(format_bytes(room) if room >= 0 else f"{format_bytes(-room)} short")
    return cells


def _verdict(plan: dict[str, Any], own_context: int) -> str:
    context = plan["max_model_len"]
    if plan["device_bytes"] is None:
        return f"A context is {context} tokens. Give --device-memory to see whether it fits."
    if plan["fits"]:
        whose = "the model's own" if context == own_context else f"of the model's {own_context}"
        verdict = f"It fits, with a context of {context} tokens ({whose}) and KV room for {plan['kv_tokens']}."
        if plan["kv_window"] is not None:
            verdict += f" A sequence keeps only its last {plan['kv_window']}."
        slots = plan["state_slots"]
        if slots is not None:
            verdict += f" State has room for {slots['num_running']} sequences and {slots['num_snapshots']} snapshots."
        return verdict
    if plan["kv_tokens"]:
        return f"A context of {context} tokens does not fit. The longest that does is {plan['kv_tokens']}."
    return "The model does not fit."
