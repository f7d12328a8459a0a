"""What a nybble checkpoint records of its own making, as lines for a terminal."""

from typing import Any

from nybble_model.errors import format_bytes


def record_lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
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
    return lines
