"""A comparison as a picture: KL divergence against size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from nybble.display.figures import STYLE
from nybble.display.tables import printable

if TYPE_CHECKING:
    from nybble.comparison.table import ComparisonRow

_NOISE_KL = 1e-7  # that of float32
_MARKERS = "os^Dv<>p"  # they tell the lines apart without colour too


def draw(rows: Sequence["ComparisonRow"], model: str) -> Figure:
    """A line for each method and a named cross for each existing checkpoint, with bars of one standard error.

    A row that loses nothing, such as the original, has no place on a log scale. A dotted line marks its size.
    """
    by_method: dict[str, list[ComparisonRow]] = {}
    existing = []
    lossless = []
    for row in sorted(rows, key=lambda row: row["size_bytes"]):
        if row["kl"] <= _NOISE_KL:
            lossless.append(row)
        elif row["quantize_seconds"] is None:
            existing.append(row)
        else:
            by_method.setdefault(row["method"], []).append(row)

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 4.4), layout="constrained")
        axes = figure.subplots()
        methods = sorted(by_method)
        lines = []
        for index, method in enumerate(methods):
            lines.append(_draw_points(axes, by_method[method], marker=_MARKERS[index % len(_MARKERS)]))
        if lines:
            axes.legend(lines, [printable(method) for method in methods], frameon=False)
        for row in existing:
            _draw_points(axes, [row], marker="x", color="dimgray")
            point = row["size_bytes"] / 1e6, row["kl"]
            axes.annotate(printable(row["name"]), point, xytext=(6, -3), textcoords="offset points", fontsize=8)
        for row in lossless:
            _mark_size(axes, row["size_bytes"] / 1e6, f"{printable(row['name'])} (no loss)")

        axes.set(xlabel="Size (MB)", ylabel="KL divergence (lower is better)", title=model)
        if by_method or existing:
            axes.set_yscale("log")
            _label_log_axis(axes)
    return figure


def _draw_points(axes: Axes, rows: Sequence["ComparisonRow"], **style: Any) -> Any:
    sizes_mb = [row["size_bytes"] / 1e6 for row in rows]
    errors = [row["kl_stderr"] or 0 for row in rows]
    return axes.errorbar(sizes_mb, [row["kl"] for row in rows], yerr=errors, capsize=2, **style)


def _mark_size(axes: Axes, size_mb: float, label: str) -> None:
    axes.axvline(size_mb, color="dimgray", linestyle=":", linewidth=1)
    at_bottom = axes.get_xaxis_transform()  # x is a size, and y a share of the height
    axes.text(size_mb, 0.02, label, transform=at_bottom, rotation=90, ha="right", va="bottom", fontsize=8)


def _label_log_axis(axes: Axes) -> None:
    """Plain numbers: at 1, 2 and 5 if the axis spans a decade or more, and otherwise at each digit."""
    low, high = axes.get_ylim()
    axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5) if high > 10 * low else range(2, 10)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
