"""`nybble inspect` and `export`."""

import json
from collections import Counter
from typing import Annotated, Any

from typer import Option

from nybble import checkpoints
from nybble.cli import options
from nybble.cli.record import record_lines
from nybble_model.errors import format_bytes


def inspect(
    model: options.Model,
    as_json: Annotated[bool, Option("--json", help="Print all of it, layer by layer, as JSON.")] = False,
    revision: options.Revision = None,
) -> None:
    """Show a checkpoint's format, size, recorded quality and memory needs."""
    summary = checkpoints.inspect(model, revision=revision)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


def export(
    model: options.Model,
    output: options.Output,
    format: Annotated[checkpoints.ExportFormat, Option(help="dense: dequantized, for transformers.")] = "dense",
    dtype: Annotated[checkpoints.ExportDtype, Option(help="Only float32 holds the weights exactly.")] = "float32",
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in a form that other tools open."""
    print(f"Wrote {checkpoints.export(model, output, format=format, dtype=dtype, revision=revision)}")


def print_summary(summary: dict[str, Any]) -> None:
    memory, context = summary["memory"], summary["max_model_len"]
    kinds = Counter(
        f"{layer['bits']}-bit in groups of {layer['group_size']}" if "bits" in layer else "dense"
        for layer in summary["layers"].values()
    )
    lines = [
        ("Model", f"{summary['model']} ({summary['model_type']}, {summary['num_parameters'] / 1e6:,.1f}M parameters)"),
        ("Format", summary["format"]),
        ("Weights", f"{format_bytes(memory['weights_bytes'])}, {summary['bits_per_weight']:.2f} bits each with scales"),
        ("Matrices", ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common())),
        ("KV cache", f"{format_bytes(context * memory['kv_bytes_per_token'])} for a full context of {context} tokens"),
    ]
    for label, value in lines + record_lines(summary):
        print(f"{label:10}{value}")
