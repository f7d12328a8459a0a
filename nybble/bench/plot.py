"""A report as one SVG picture: each latency, and the throughput, against the load."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nybble.bench.results import LATENCIES, PERCENTILES, Report, Stage
from nybble.bench.table import sweep_verdict
from nybble_model.errors import NybbleError

_COLORS = dict(zip(PERCENTILES, ("#0072b2", "#009e73", "#e69f00"), strict=True))  # apart for the colour-blind too
_MISSED_COLOR = "#cc2222"
_LOG_SCALE_RATIO = 50  # latencies that lie further apart than this get a log scale
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text in the file
    "text.parse_math": False,  # a dollar sign in a model's name does not start a formula
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def save_plot(report: Report, path: Path) -> None:
    """Draw a report that has at least one stage."""
    with matplotlib.rc_context(_STYLE):
        try:
            draw(report).savefig(path, format="svg")
        except OSError as error:
            raise NybbleError(f"Cannot write {path}: {error.strerror}.", "Choose another --plot.") from None


def draw(report: Report) -> Figure:
    """A figure with a panel for each latency and one for the throughput."""
    stages = sorted(report.stages, key=lambda stage: stage.level)
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(_title(report))
    *latency_panels, throughput_panel = figure.subplots(2, 2).flat
    for panel, latency in zip(latency_panels, LATENCIES, strict=True):
        _draw_latency(panel, report, stages, latency)
    latency_panels[0].legend()

    throughput_panel.set_title("Output tokens a second")
    throughput_panel.plot([stage.output_tokens_per_s for stage in stages], marker="o", color="#444444")
    _start_at_zero(throughput_panel)
    for panel in figure.axes:
        _label_loads(panel, stages)
    return figure


def _title(report: Report) -> str:
    lines = [f"{report.model} at {report.url}"]
    if report.settings["sweep"]:
        lines.append(sweep_verdict(report))
    if report.goals:
        lines.append("Dashed: a goal. A load in red missed a goal.")
    return "\n".join(lines)


def _draw_latency(panel: Axes, report: Report, stages: Sequence[Stage], latency: str) -> None:
    drawn_ms = []
    for percentile, color in _COLORS.items():
        distributions = [stage.latency_ms[latency] or {} for stage in stages]
        values_ms = [distribution.get(percentile, math.nan) for distribution in distributions]  # NaN leaves a gap
        panel.plot(values_ms, marker="o", color=color, label=percentile)
        drawn_ms += values_ms
    for goal in report.goals:
        if goal.latency == latency:
            panel.axhline(goal.limit_ms, color=_COLORS[goal.percentile], linestyle="--", linewidth=1)
            drawn_ms.append(goal.limit_ms)

    positive_ms = [value for value in drawn_ms if value > 0]
    if positive_ms and max(positive_ms) > _LOG_SCALE_RATIO * min(positive_ms):
        panel.set_title(f"{LATENCIES[latency]}, ms (log scale)")
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:,g}")
    else:
        panel.set_title(f"{LATENCIES[latency]}, ms")
        _start_at_zero(panel)


def _start_at_zero(panel: Axes) -> None:
    _, top = panel.get_ylim()
    panel.set_ylim(0, 1.05 * top)  # with room for the markers of a flat line


def _label_loads(panel: Axes, stages: Sequence[Stage]) -> None:
    """The stages are evenly spaced, since a sweep's rates crowd around its limit."""
    panel.set_xlabel("Requests sent a second" if stages[0].kind == "rate" else "Requests at once")
    panel.set_xticks(range(len(stages)), [_load_label(stage) for stage in stages], fontsize="small")
    panel.set_xlim(-0.5, len(stages) - 0.5)
    panel.grid(axis="y", color="#dddddd")
    for label, stage in zip(panel.get_xticklabels(), stages, strict=True):
        if stage.failed or stage.missed:
            label.set_color(_MISSED_COLOR)


def _load_label(stage: Stage) -> str:
    return f"{stage.level:g}\n{stage.failed} failed" if stage.failed else f"{stage.level:g}"
