"""A report as text. Rows have fixed widths, so that each can be printed when its stage ends."""

from collections.abc import Iterator

from nybble.bench.memory import PROCESS
from nybble.bench.results import LATENCIES, PERCENTILES, Report, Stage
from nybble_model.errors import format_bytes


def heading(report: Report) -> str:
    titles = "".join(f"{f'{title}, ms':>21}" for title in LATENCIES.values())
    names = "".join(f"{name:>7}" for name in PERCENTILES) * len(LATENCIES)
    return (
        f"{report.model} at {report.url}\n\n{'Requests':>25}{'Per second':>16}{titles}{'Peak':>10}\n"
        f"{'Load':12}{'OK':>6}{'Failed':>7}{'Requests':>9}{'Tokens':>7}{names}{'memory':>10}"
    )


def row(stage: Stage, has_goals: bool) -> str:
    spreads = [stage.latency_ms[name] or {} for name in LATENCIES]
    latencies = "".join(f" {figure(spread.get(name)):>6}" for spread in spreads for name in PERCENTILES)
    peaks = stage.peak_memory_bytes
    peak = max((nbytes for place, nbytes in peaks.items() if place != PROCESS), default=peaks.get(PROCESS))
    rates = f" {figure(stage.requests_per_s):>8} {figure(stage.output_tokens_per_s):>6}"
    verdict = f"  {'missed' if stage.missed else 'met'}" * has_goals
    memory = format_bytes(peak) if peak else "-"
    return f"{stage.label:12}{stage.succeeded:6}{stage.failed:7}{rates}{latencies}{memory:>10}{verdict}"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def notes(report: Report) -> Iterator[str]:
    if last := next((stage for stage in reversed(report.stages) if stage.succeeded), None):
        answers = f"answers {figure(last.mean_output_tokens)}"
        if last.mean_prompt_tokens is None:
            yield f"The server sends no usage, so a chunk counts as a token. On average, {answers}."
        else:
            cached = f" ({figure(last.mean_cached_tokens)} cached)" if last.mean_cached_tokens else ""
            yield f"Mean tokens at {last.label}: prompts {figure(last.mean_prompt_tokens)}{cached}, {answers}."
        if list(last.peak_memory_bytes) == [PROCESS]:
            yield "Memory is that of the server's HTTP process. It reports none for its devices."
    for stage in report.stages:
        for kind, error in stage.errors.items():
            yield f"At {stage.label}, {error['count']} FAILED: {kind} ({error['example']})."
        if stage.missed:
            yield f"At {stage.label}, the goal was missed: {', '.join(stage.missed)}."
        elif not stage.kept_up:
            yield f"At {stage.label}, the queue grew: a longer run would be slower."
        if stage.client_lagged:
            yield f"At {stage.label}, this client sent up to {stage.send_lag_p99_ms:.0f} ms late. Give it more CPU."
    if report.settings["sweep"] and report.stages:
        yield sweep_verdict(report)


def sweep_verdict(report: Report) -> str:
    goals = " and ".join(map(str, report.goals))
    if report.highest_rate is None:
        return f"No rate met {goals}, down to {min(stage.level for stage in report.stages):.4g} requests a second."
    is_bounded = any(stage.missed for stage in report.stages)
    bound = "" if is_bounded else " No rate missed it, so the limit is higher."
    return f"The highest rate that met {goals} is {report.highest_rate:.4g} requests a second.{bound}"
