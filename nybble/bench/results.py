"""Turns timed requests into figures. A failed request adds to no latency and no throughput."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from nybble.bench.client import Sample
from nybble.bench.settings import Goal, Load

LATENCIES = {"ttft": "First token", "itl": "Between tokens", "e2e": "Whole request"}  # those shown; tpot is in JSON
PERCENTILES = ("p50", "p95", "p99")
MAX_LAG_MS = 100  # past this, the figures describe the client
_BACKLOG_SHARE = 0.1  # of a stage's length, by which the wait for a first token may grow


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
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
    mean_cached_tokens: float | None
    mean_output_tokens: float | None
    latency_ms: dict[str, dict[str, float] | None]  # None: nothing to measure
    send_lag_p99_ms: float
    kept_up: bool
    peak_memory_bytes: dict[str, int]
    missed: list[str]  # why the goals are not met

    @property
    def label(self) -> str:
        return f"{self.level:.4g}/s" if self.kind == "rate" else f"{self.level:g} at once"

    @property
    def client_lagged(self) -> bool:
        return self.send_lag_p99_ms > MAX_LAG_MS


@dataclass(slots=True, kw_only=True)
class Report:
    url: str
    model: str | None = None
    settings: dict[str, Any]
    goals: list[Goal]
    stages: list[Stage] = field(default_factory=list)
    highest_rate: float | None = None  # of a sweep


def summarize(load: Load, samples: list[Sample], seconds: float, goals: Sequence[Goal], peaks: dict[str, int]) -> Stage:
    good = [sample for sample in samples if not sample.failure]
    errors: dict[str, dict[str, Any]] = {}
    for failure in (sample.failure for sample in samples if sample.failure):
        errors.setdefault(failure.kind, {"count": 0, "example": failure.detail})["count"] += 1
    waits_s = [sample.text_times_s[0] - sample.due_s for sample in good]
    latency_ms = {
        "ttft": _spread(waits_s),
        "itl": _spread([after - before for sample in good for before, after in pairwise(sample.text_times_s)]),
        "tpot": _spread(
            [
                (sample.text_times_s[-1] - sample.text_times_s[0]) / (sample.num_output_tokens - 1)
                for sample in good
                if sample.num_output_tokens > 1 and len(sample.text_times_s) > 1
            ]
        ),
        "e2e": _spread([sample.ended_s - sample.due_s for sample in good]),
    }
    kept_up = True
    if load.kind == "rate":
        planned_s = load.num_arrivals / load.level
        seconds = max(seconds, planned_s)
        kept_up = _growth(waits_s) <= _BACKLOG_SHARE * planned_s
    missed = [f"{len(samples) - len(good)} failed"] * bool(errors) + ["the queue grew"] * (not kept_up)
    for goal in goals:
        if (spread := latency_ms[goal.latency]) is None:
            missed.append(f"no {goal.latency} to measure")
        elif spread[goal.percentile] > goal.limit_ms:
            missed.append(f"{goal.latency}:{goal.percentile} was {spread[goal.percentile]:.1f}ms")

    usages = [sample.usage for sample in good if sample.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    return Stage(
        kind=load.kind,
        level=load.level,
        seconds=seconds,
        succeeded=len(good),
        failed=len(samples) - len(good),
        errors=errors,
        requests_per_s=len(good) / seconds,
        output_tokens_per_s=sum(sample.num_output_tokens for sample in good) / seconds,
        prompt_tokens_per_s=sum(usage.prompt_tokens for usage in usages) / seconds if usages else None,
        mean_prompt_tokens=_mean([usage.prompt_tokens for usage in usages]),
        mean_cached_tokens=_mean([detail.cached_tokens or 0 for detail in details]),
        mean_output_tokens=_mean([sample.num_output_tokens for sample in good]),
        latency_ms=latency_ms,
        send_lag_p99_ms=1000 * float(np.percentile([sample.sent_s - sample.due_s for sample in samples], 99)),
        kept_up=kept_up,
        peak_memory_bytes=peaks,
        missed=missed if goals else [],
    )


def _growth(waits_s: list[float]) -> float:
    """From a stage's start to its end, judged by the medians of its halves, which lie half a stage apart."""
    half = len(waits_s) // 2
    return 2 * float(np.median(waits_s[half:]) - np.median(waits_s[:half])) if half else 0


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _spread(values_s: list[float]) -> dict[str, float] | None:
    if not values_s:
        return None
    values_ms = 1000 * np.array(values_s)
    percentiles = {name: float(np.percentile(values_ms, int(name[1:]))) for name in PERCENTILES}
    return {"mean": float(values_ms.mean()), **percentiles, "max": float(values_ms.max())}
