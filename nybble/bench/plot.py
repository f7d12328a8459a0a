"""A report as one SVG picture: each latency, and the throughput, against the load."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from nybble.bench.results import LATENCIES, PERCENTILES, Report, Stage
from nybble.bench.table import sweep_verdict

_COLORS = dict(zip(PERCENTILES, ("#0072b2", "#009e73", "#e69f00"), strict=True))  # apart for the colour-blind too
_RED = "#c22"
_WIDTH, _HEIGHT = 400, 190  # of a panel's axes

Series = dict[str, list[float | None]]  # by colour, a value for each stage


def draw(report: Report) -> str:
    stages = sorted(report.stages, key=lambda stage: stage.level)
    panels = []
    for latency, title in LATENCIES.items():
        spreads = [stage.latency_ms[latency] or {} for stage in stages]
        series: Series = {color: [spread.get(name) for spread in spreads] for name, color in _COLORS.items()}
        goals = {_COLORS[goal.percentile]: goal.limit_ms for goal in report.goals if goal.latency == latency}
        panels.append(_panel(f"{title}, ms", stages, series, goals))
    panels.append(_panel("Output tokens a second", stages, {"#444": [s.output_tokens_per_s for s in stages]}, {}))

    parts = [
        '<rect width="1000" height="660" fill="white"/>',
        _text(20, 28, f"{report.model} at {report.url}", size=16),
    ]
    if report.settings["sweep"]:
        parts.append(_text(20, 48, sweep_verdict(report)))
    parts += [_text(20 + 55 * i, 68, f"● {name}", color=color) for i, (name, color) in enumerate(_COLORS.items())]
    if report.goals:
        parts.append(_text(185, 68, "Dashed: a goal. A load in red missed a goal."))
    for i, panel in enumerate(panels):
        parts.append(f'<g transform="translate({75 + 490 * (i % 2)} {115 + 280 * (i // 2)})">{"".join(panel)}</g>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 660" font-family="sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _panel(title: str, stages: Sequence[Stage], series: Series, goals: dict[str, float]) -> Iterator[str]:
    ticks, is_log = _ticks([value for values in (*series.values(), goals.values()) for value in values if value])
    scale = math.log if is_log else float
    xs = [_WIDTH * (i + 0.5) / len(stages) for i in range(len(stages))]

    def y(value: float) -> float:
        share = (scale(max(value, ticks[0])) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))
        return round(_HEIGHT * (1 - share), 1)

    yield _text(0, -14, title + " (log scale)" * is_log, size=14)
    for tick in ticks:
        yield f'<path d="M0 {y(tick)}h{_WIDTH}" stroke="#ddd"/>' + _text(-6, y(tick) + 4, f"{tick:,g}", anchor="end")
    for color, limit in goals.items():
        yield f'<path d="M0 {y(limit)}h{_WIDTH}" stroke="{color}" stroke-dasharray="6 4"/>'
    for color, values in series.items():
        points = [(round(x, 1), y(value)) for x, value in zip(xs, values, strict=True) if value is not None]
        line = " ".join(f"{x},{height}" for x, height in points)
        yield f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{height}" r="3.5" fill="{color}"/>' for x, height in points)
    for x, stage in zip(xs, stages, strict=True):
        color = _RED if stage.failed or stage.missed else "#222"
        yield _text(x, _HEIGHT + 16, f"{stage.level:g}", anchor="middle", color=color, size=11)
        if stage.failed:
            yield _text(x, _HEIGHT + 29, f"{stage.failed} failed", anchor="middle", color=_RED, size=9)
    unit = "Requests sent a second" if stages[0].kind == "rate" else "Requests at once"
    yield _text(_WIDTH / 2, _HEIGHT + 44, unit, anchor="middle")


def _ticks(values: list[float]) -> tuple[list[float], bool]:
    """Round numbers that span the values, and whether they are powers of ten."""
    low, high = min(values, default=1), max(values, default=1)
    if high > 50 * low:
        return [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)], True
    unit = 10.0 ** math.floor(math.log10(high / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if high <= 5 * unit * factor)
    return [step * i for i in range(math.ceil(high / step) + 1)], False


def _text(x: float, y: float, text: str, *, anchor: str = "start", color: str = "#222", size: int = 12) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{color}" font-size="{size}">{escape(text)}</text>'
