"""`nybble quantize`, `inspect` and `export`."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nybble import checkpoints
from nybble.cli import options
from nybble_model.errors import format_bytes
from nybble_quantize.recipe import Method


def quantize(
    model: options.Model,
    output: options.Output,
    method: Annotated[Method, Option(help="auto is gptq. rtn needs no calibration, and loses more.")] = "auto",
    bits: Annotated[int, Option(help="2, 3, 4, 5, 6 or 8.")] = 4,
    group_size: Annotated[int | None, Option(help="Weights that share a scale. Default: by the model's width.")] = None,
    calibration: Annotated[Path | None, Option(help="Plain text or JSON lines. Default: a built-in corpus.")] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. Default: 64.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a window. Default: 512.")] = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
) -> None:
    """Turn a model into a packed low-bit checkpoint."""
    checkpoints.quantize(
        model,
        output,
        method=method,
        bits=bits,
        group_size=group_size,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        device=device,
        revision=revision,
    )
    _print_summary(checkpoints.inspect(output))
    print(f"\nServe it with: nybble serve {shlex.quote(str(output))}")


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
        _print_summary(summary)


def export(
    model: options.Model,
    output: options.Output,
    format: Annotated[checkpoints.ExportFormat, Option(help="dense: dequantized, for transformers.")] = "dense",
    dtype: Annotated[checkpoints.ExportDtype, Option(help="Only float32 holds the weights exactly.")] = "float32",
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in a form that other tools open."""
    print(f"Wrote {checkpoints.export(model, output, format=format, dtype=dtype, revision=revision)}")


def _print_summary(summary: dict[str, Any]) -> None:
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
    if recipe := summary["recipe"]:
        source, text, cost, evidence = summary["source"], recipe["calibration"], summary["cost"], summary["evidence"]
        lines += [
            ("Source", source["model"] + (f" at {source['revision']}" if source["revision"] else "")),
            ("Method", recipe["method"] + (f", on {text['num_tokens']} tokens ({text['text']})" if text else "")),
            ("Cost", f"{cost['seconds']:.0f} s, {format_bytes(cost['peak_memory_bytes'])} at peak"),
            ("Quality", f"on {evidence['num_tokens']} tokens of {evidence['text']}:"),
            ("", f"KL divergence {evidence['kl']:.4f}, top-1 agreement {evidence['top1']:.1%}"),
            ("", f"perplexity {evidence['perplexity']:.2f} (original {evidence['original_perplexity']:.2f})"),
            *(("Note", note) for note in cost["notes"]),
        ]
    for label, value in lines:
        print(f"{label:10}{value}")
