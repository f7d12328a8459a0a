"""Compares guidellm's latencies with nybble's own, on the very same requests.

    nybble serve MODEL --log-format json 2> server.log
    guidellm run ... --output kind=json,path=guidellm.json
    python benchmarks/same_requests.py guidellm.json server.log --url http://localhost:8000

Send the server nothing else, since its histograms hold every request that it has answered.
"""

import argparse
import json
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import harness  # noqa: F401 (makes the checkout importable)
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from nybble.bench.results import percentile

PERCENTS = (50, 95, 99)
# Each latency's name in guidellm, with its unit in ms; its field in the request log; and its histogram.
LATENCIES = {
    "First token": ("time_to_first_token_ms", 1, "first_token_seconds", "time_to_first_token_seconds"),
    "Whole request": ("request_latency", 1000, "seconds", "e2e_request_latency_seconds"),
}


def figures(values_ms: Sequence[float]) -> list[float]:
    """The mean and the percentiles, as `nybble bench` takes them."""
    return [fmean(values_ms), *(percentile(values_ms, percent) for percent in PERCENTS)]


def histogram_figures(metrics: str, name: str) -> list[float]:
    """The mean, and the percentiles as Prometheus's `histogram_quantile` estimates them, in ms."""
    (family,) = (family for family in text_string_to_metric_families(metrics) if family.name == name)
    totals = {sample.name.removeprefix(name): sample.value for sample in family.samples}
    buckets = [sample for sample in family.samples if "le" in sample.labels]
    bounds_ms = [0, *(1000 * float(bucket.labels["le"]) for bucket in buckets)]
    counts = [0, *(bucket.value for bucket in buckets)]
    estimates = [1000 * totals["_sum"] / totals["_count"]]
    for percent in PERCENTS:
        rank = percent / 100 * totals["_count"]
        upper = int(np.searchsorted(counts, rank))
        estimates.append(float(np.interp(rank, counts[upper - 1 : upper + 1], bounds_ms[upper - 1 : upper + 1])))
    return estimates


def main() -> None:
    """Print how far each source's figures lie from guidellm's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="guidellm's JSON, of one benchmark")
    parser.add_argument("log", type=Path, help="the server's log, in JSON")
    parser.add_argument("--url", required=True, help="the server, which is still running")
    arguments = parser.parse_args()

    (benchmark,) = json.loads(arguments.report.read_text())["benchmarks"]
    requests = benchmark["requests"]["successful"]
    lines = [json.loads(line) for line in arguments.log.read_text().splitlines() if line.startswith("{")]
    by_id = {line["request_id"]: line for line in lines if "request_id" in line}
    logged = [by_id[request["response_id"].partition("-")[2]] for request in requests]
    with urllib.request.urlopen(f"{arguments.url}/metrics") as response:
        metrics = response.read().decode()

    print("| Latency | Source | Mean | p50 | p95 | p99 |")
    print("| --- | --- | --- | --- | --- | --- |")
    for title, (guidellm_name, unit_ms, log_field, histogram) in LATENCIES.items():
        summary = benchmark["metrics"][guidellm_name]["successful"]
        theirs = unit_ms * np.array([summary["mean"], *(summary["percentiles"][f"p{p}"] for p in PERCENTS)])
        sources = {
            "guidellm's timings, with our percentiles": figures([unit_ms * each[guidellm_name] for each in requests]),
            "The request log": figures([1000 * line[log_field] for line in logged]),
            "The `nybble_` histogram": histogram_figures(metrics, f"nybble_{histogram}"),
            "The `vllm:` histogram": histogram_figures(metrics, f"vllm:{histogram}"),
        }
        for source, ours in sources.items():
            differences = " | ".join(f"{ratio - 1:+.0%}" for ratio in ours / theirs)
            print(f"| {title} | {source} | {differences} |")


if __name__ == "__main__":
    main()
