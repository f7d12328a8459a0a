"""A report as text. Rows have fixed widths, so that each can be printed when its stage ends."""

from collections.abc import Iterator

from nybble.bench.memory import PROCESS
from nybble.bench.results import LATENCIES, PERCENTILES, Report, Stage
from nybble_model.errors import format_bytes


def heading(report: Report) -> str:
    """The title, and the two lines of column names."""
    titles = "".join(f"{title}, ms".rjust(21) for title in LATENCIES.values())
    percentiles = "".join(f"{name:>7}" for name in PERCENTILES) * len(LATENCIES)
    return (
        f"{report.model} at {report.url}\n\n"
        f"{'Requests':>25}{'Per second':>16}{titles}{'Peak':>10}\n"
        f"{'Load':12}{'OK':>6}{'Failed':>7}{'Requests':>9}{'Tokens':>7}{percentiles}{'memory':>10}"
    )


def row(stage: Stage, *, has_goals: bool) -> str:
    """One stage's line of the table."""
    line = f"{stage.label:12}{stage.succeeded:6}{stage.failed:7}"
    line += f" {_figure(stage.requests_per_s):>8} {_figure(stage.output_tokens_per_s):>6}"
    for latency in LATENCIES:
        distribution = stage.latency_ms[latency] or {}
        for percentile in PERCENTILES:
            line += f" {_figure(distribution.get(percentile)):>6}"
    line += f"{_peak_memory(stage):>10}"
    if has_goals:
        line += "  missed" if stage.missed else "  met"
    return line


def notes(report: Report) -> Iterator[str]:
    """The lines under the table: the mean lengths, what went wrong in each stage, and a sweep's verdict."""
    answered = [stage for stage in report.stages if stage.succeeded]
    if answered:
        yield _mean_lengths(answered[-1], report.num_template_tokens)
        if report.has_measured_words is False:
            yield "Each word of a prompt was taken for one token. For exact lengths, give --tokenizer."
        if min(stage.succeeded for stage in answered) < 100:
            yield "With fewer than 100 requests in a stage, p99 is the slowest one, and p95 varies from run to run."
        if list(answered[-1].peak_memory_bytes) == [PROCESS]:
            yield "Memory is that of the server's HTTP process. It reports none for its devices."
    for stage in report.stages:
        for kind, error in stage.errors.items():
            yield f"At {stage.label}, {error['count']} FAILED: {kind} ({error['example']})."
        if stage.num_off_length:
            remedy = (
                "Leave out or correct --tokenizer."
                if report.settings["tokenizer"]
                else "Try --tokenizer, or longer ones."
            )
            yield f"At {stage.label}, the server counted another length in {stage.num_off_length} prompts. {remedy}"
        if stage.missed:
            yield f"At {stage.label}, the goal was missed: {', '.join(stage.missed)}."
        elif not stage.kept_up:
            yield f"At {stage.label}, the queue grew: a longer run would be slower."
        if stage.client_lagged:
            yield f"At {stage.label}, this client sent up to {stage.send_lag_p99_ms:.0f} ms late. Give it more CPU."
    if report.settings["sweep"] and report.stages:
        yield sweep_verdict(report)


def sweep_verdict(report: Report) -> str:
    """What a sweep found, in a sentence."""
    goals = " and ".join(map(str, report.goals))
    if report.highest_rate is None:
        return f"No rate met {goals}, down to {min(stage.level for stage in report.stages):.4g} requests a second."
    verdict = f"The highest rate that met {goals} is {report.highest_rate:.4g} requests a second."
    if not any(stage.missed for stage in report.stages):
        verdict += " No rate missed it, so the limit is higher."
    return verdict


def _mean_lengths(stage: Stage, num_template_tokens: int | None) -> str:
    answers = f"answers {_figure(stage.mean_output_tokens)}"
    if stage.mean_prompt_tokens is None:
        return f"The server sends no usage, so a chunk counts as a token. On average, {answers}."
    prompts = f"prompts {_figure(stage.mean_prompt_tokens - (num_template_tokens or 0))}"
    if num_template_tokens:
        prompts += f" plus {num_template_tokens} of the chat template"
    if stage.mean_cached_tokens:
        prompts += f" ({_figure(stage.mean_cached_tokens)} cached)"
    return f"Mean tokens at {stage.label}: {prompts}, {answers}."


def _peak_memory(stage: Stage) -> str:
    """That of the fullest rank, or of the HTTP process if the server reports no ranks."""
    of_ranks = [nbytes for place, nbytes in stage.peak_memory_bytes.items() if place != PROCESS]
    peak = max(of_ranks, default=stage.peak_memory_bytes.get(PROCESS))
    return format_bytes(peak) if peak else "-"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"
