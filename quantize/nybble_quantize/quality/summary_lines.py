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
    text = recipe["calibration"]
    cost = manifest["cost"]
    lines = [
        ("Source", _describe_source(manifest["source"])),
        ("Method", _describe_method(recipe)),
        ("", f"calibrated on {text['num_tokens']} tokens ({text['text']})" if text else "not calibrated"),
    ]
    if recipe["overrides"]:
        lines.append(("Overrides", ", ".join(recipe["overrides"])))
    if recipe["hadamard_size"]:
        lines.append(("Rotation", f"Hadamard blocks of up to {recipe['hadamard_size']} inputs"))
    if recipe["serve_flags"]:
        lines.append(("Fits", recipe["serve_flags"]))
    lines.append(("Cost", f"{cost['seconds']:.0f} s, {format_bytes(cost['peak_memory_bytes'])} at peak"))
    if manifest["evidence"] is None:
        lines.append(("Quality", "not measured; nybble eval measures it"))
    else:
        lines += quality_lines(manifest["evidence"])
    lines += [("Note", note) for note in cost["notes"]]
    return lines


def quality_lines(figures: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Labelled lines, from a manifest's evidence or from the result of `evaluate`, which has more."""
    heading = f"on {figures['num_tokens']} tokens of {figures['text']}"
    if figures.get("activations", "float32") != "float32":
        heading += f", with {figures['activations']} activations"
    first = ("Quality", f"{heading}:")
    if figures["kl"] is None:
        return [first, ("", f"perplexity {figures['perplexity']:.2f}; pass --against for the rest")]
    divergence = f"KL divergence {format_kl(figures['kl'])}"
    if figures.get("kl_stderr") is not None:
        divergence += f" (standard error {format_kl(figures['kl_stderr'])})"
    return [
        first,
        ("", f"{divergence}, top-1 agreement {figures['top1']:.1%}"),
        ("", f"perplexity {figures['perplexity']:.2f} (original {figures['original_perplexity']:.2f})"),
    ]


def format_kl(kl: float) -> str:
    """Four decimals, or six for what those would hardly tell from zero, such as the loss at 8 bits."""
    return f"{kl:.6f}" if 0 < kl < 0.001 else f"{kl:.4f}"


def _describe_source(source: Mapping[str, Any]) -> str:
    name: str = source["model"]
    if source["revision"]:
        name += f" at {source['revision']}"
    elif not source["in_memory"]:
        name = Path(name).name  # format 1 recorded a whole path
    return f"{name}, as it was in memory" if source["in_memory"] else name


def _describe_method(recipe: Mapping[str, Any]) -> str:
    size = f"to fit {recipe['fit']}" if recipe["fit"] else f"at --bits {recipe['bits']:g}"
    parts = [f"{recipe['method']} {size}", _WIDTHS[recipe["allocation"]]]
    if recipe["group_size"]:
        parts.append(f"groups of {recipe['group_size']}")
    if recipe["target"] != "nybble":
        parts.append(f"for export as {recipe['target']}")
    return ", ".join(parts)
