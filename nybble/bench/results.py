"""Turns timed requests into figures. A failed request adds to no latency and no throughput."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nybble.bench.client import Sample
from nybble.bench.settings import Goal, Load

LATENCIES = {"ttft": "First token", "itl": "Between tokens", "e2e": "Whole request"}  # those shown; tpot is in JSON
PERCENTILES = ("p50", "p95", "p99")
MAX_LAG_MS = 100  # past this, the figures describe the client
_BACKLOG_SHARE = 0.1  # of a stage's length, by which the wait for a first token may grow


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """The figures for one level of load."""

    kind: str
    level: float
    seconds: float
    succeeded: int
    failed: int
    errors: dict[str, dict[str, Any]]  # by kind: a count and an example
    requests_per_s: float
    output_tokens_per_s: float
    prompt_tokens_per_s: float | None  # None: the server sends no usage
    mean_prompt_tokens: float | None
    num_off_length: int  # random prompts in which the server counted another length than was asked for
    mean_cached_tokens: float | None
    mean_output_tokens: float | None
    latency_ms: dict[str, dict[str, float] | None]  # None: nothing to measure
    send_lag_p99_ms: float
    kept_up: bool
    peak_memory_bytes: dict[str, int]
    missed: list[str]  # why the goals are not met

    @property
    def label(self) -> str:
        """The load, as the table shows it."""
        return f"{self.level:.4g}/s" if self.kind == "rate" else f"{self.level:g} at once"

    @property
    def client_lagged(self) -> bool:
        """Whether requests left so late that the figures describe this client and not the server."""
        return self.send_lag_p99_ms > MAX_LAG_MS


@dataclass(slots=True, kw_only=True)
class Report:
    """A whole load test, as `--json` prints it."""

    url: str
    model: str | None = None
    settings: dict[str, Any]
    goals: list[Goal]
    has_measured_words: bool | None = None  # false if each random word had to be taken for a token
    num_template_tokens: int | None = None  # that the server adds to each random prompt
    stages: list[Stage] = field(default_factory=list)
    highest_rate: float | None = None  # of a sweep

    @property
    def passed(self) -> bool:
        """Whether some rate of a sweep met the goals, or else whether every stage did, with no failed request."""
        if self.settings["sweep"]:
            return self.highest_rate is not None
        return not any(stage.failed or stage.missed for stage in self.stages)


def summarize(load: Load, samples: list[Sample], seconds: float, goals: Sequence[Goal], peaks: dict[str, int]) -> Stage:
    """The figures of a stage that took `seconds`. `peaks` is the server's peak memory in it."""
    good = [sample for sample in samples if not sample.failure]
    num_failed = len(samples) - len(good)
    latencies_s = _latencies(good)
    latency_ms = {name: _distribution(values_s) for name, values_s in latencies_s.items()}
    kept_up = True
    if load.kind == "rate":
        planned_s = load.num_arrivals / load.level
        seconds = max(seconds, planned_s)
        kept_up = _growth(latencies_s["ttft"]) <= _BACKLOG_SHARE * planned_s

    missed = []
    if goals and num_failed:
        missed.append(f"{num_failed} failed")
    if goals and not kept_up:
        missed.append("the queue grew")
    missed += _missed_goals(goals, latency_ms)

    usages = [sample.usage for sample in good if sample.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    return Stage(
        kind=load.kind,
        level=load.level,
        seconds=seconds,
        succeeded=len(good),
        failed=num_failed,
        errors=_count_errors(samples),
        requests_per_s=len(good) / seconds,
        output_tokens_per_s=sum(sample.num_output_tokens for sample in good) / seconds,
        prompt_tokens_per_s=sum(usage.prompt_tokens for usage in usages) / seconds if usages else None,
        mean_prompt_tokens=_mean([usage.prompt_tokens for usage in usages]),
        num_off_length=sum(map(_is_off_length, good)),
        mean_cached_tokens=_mean([detail.cached_tokens or 0 for detail in details]),
        mean_output_tokens=_mean([sample.num_output_tokens for sample in good]),
        latency_ms=latency_ms,
        send_lag_p99_ms=1000 * percentile([sample.sent_s - sample.due_s for sample in samples], 99),
        kept_up=kept_up,
        peak_memory_bytes=peaks,
        missed=missed,
    )


def percentile(values: ArrayLike, percent: float) -> float:
    """The nearest rank: the least of the values that at least so many percent of them do not exceed.

    Interpolating would give a latency that no request had, and would meet a goal that too many requests miss.
    """
    return float(np.percentile(np.asarray(values), percent, method="inverted_cdf"))


def _latencies(samples: list[Sample]) -> dict[str, list[float]]:
    """Each measurement, in seconds, of time to first token, inter-token latency, time per output token, end to end."""
    latencies_s: dict[str, list[float]] = {"ttft": [], "itl": [], "tpot": [], "e2e": []}
    for sample in samples:
        times_s = sample.text_times_s
        latencies_s["ttft"].append(times_s[0] - sample.due_s)
        latencies_s["itl"] += [after - before for before, after in pairwise(times_s)]
        if sample.num_output_tokens > 1 and len(times_s) > 1:
            latencies_s["tpot"].append((times_s[-1] - times_s[0]) / (sample.num_output_tokens - 1))
        latencies_s["e2e"].append(sample.ended_s - sample.due_s)
    return latencies_s


def _is_off_length(sample: Sample) -> bool:
    return sample.expected_prompt_tokens is not None and sample.num_prompt_tokens != sample.expected_prompt_tokens


def _count_errors(samples: list[Sample]) -> dict[str, dict[str, Any]]:
    errors: dict[str, dict[str, Any]] = {}
    for sample in samples:
        if sample.failure:
            error = errors.setdefault(sample.failure.kind, {"count": 0, "example": sample.failure.detail})
            error["count"] += 1
    return errors


def _missed_goals(goals: Sequence[Goal], latency_ms: dict[str, dict[str, float] | None]) -> list[str]:
    missed = []
    for goal in goals:
        distribution = latency_ms[goal.latency]
        if distribution is None:
            missed.append(f"no {goal.latency} to measure")
        elif distribution[goal.percentile] > goal.limit_ms:
            missed.append(f"{goal.latency}:{goal.percentile} was {distribution[goal.percentile]:.1f}ms")
    return missed


def _growth(waits_s: list[float]) -> float:
    """How much the wait grew over a stage, judged by the medians of its halves, which lie half a stage apart."""
    half = len(waits_s) // 2
    if half == 0:
        return 0
    return 2 * float(np.median(waits_s[half:]) - np.median(waits_s[:half]))


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _distribution(values_s: list[float]) -> dict[str, float] | None:
    if not values_s:
        return None
    values_ms = 1000 * np.array(values_s)
    percentiles = {name: percentile(values_ms, int(name[1:])) for name in PERCENTILES}
    return {"mean": float(values_ms.mean()), **percentiles, "max": float(values_ms.max())}
