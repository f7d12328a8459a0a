"""What a checkpoint records of its own making, in words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nybble_model.errors import format_bytes

_WIDTHS = {
    "measured": "widths by measured sensitivity",
    "weights": "widths by estimated sensitivity",
    "uniform": "one width",
}


def record_lines(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Labelled lines, from a manifest as plain data. A checkpoint that we did not make has none."""
    recipe = manifest.get("recipe")
    if not recipe:
        return []
    source = manifest["source"]
    text = recipe["calibration"]
    cost = manifest["cost"]
    size = f"to fit {recipe['fit']}" if recipe["fit"] else f"at --bits {recipe['bits']:g}"
    lines = [
        ("Source", f"{source['model']} at {source['revision']}" if source["revision"] else Path(source["model"]).name),
        ("Method", f"{recipe['method']} {size}, {_WIDTHS[recipe['allocation']]}"),
        ("", f"calibrated on {text['num_tokens']} tokens ({text['text']})" if text else "not calibrated"),
    ]
    if recipe["overrides"]:
        lines.append(("Overrides", ", ".join(recipe["overrides"])))
    if recipe["serve_flags"]:
        lines.append(("Fits", recipe["serve_flags"]))
    lines.append(("Cost", f"{cost['seconds']:.0f} s, {format_bytes(cost['peak_memory_bytes'])} at peak"))
    lines += quality_lines(manifest["evidence"])
    lines += [("Note", note) for note in cost["notes"]]
    return lines


def quality_lines(evidence: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Labelled lines, from the evidence as plain data."""
    first = ("Quality", f"on {evidence['num_tokens']} tokens of {evidence['text']}:")
    if evidence["kl"] is None:
        return [first, ("", f"perplexity {evidence['perplexity']:.2f}; pass --against for the rest")]
    return [
        first,
        ("", f"KL divergence {evidence['kl']:.4f}, top-1 agreement {evidence['top1']:.1%}"),
        ("", f"perplexity {evidence['perplexity']:.2f} (original {evidence['original_perplexity']:.2f})"),
    ]
