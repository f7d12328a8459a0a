"""Compares nybble with another OpenAI-compatible server that has the same model, and plots the comparisons.

    python benchmarks/servers.py run --ours http://localhost:8000 --peer http://localhost:8001 --save smol.json
    python benchmarks/servers.py plot speed.svg "SmolLM2-135M=smol.json" --peer-name llama.cpp

Run nothing else meanwhile. The servers take turns on the same prompts, so a drift in the machine's speed hits both.
Prompts are new random token ids, which no prefix cache has seen and no tokenizer can make longer for one of them.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import charts

from nybble.bench.client import Client, open_session
from nybble.bench.settings import Target, api_root
from nybble_model.errors import NybbleError

TOKEN_IDS = range(300, 30_000)  # ordinary ones in the usual vocabularies
REST_S = 0.25  # for the other server's threads to stop spinning


class Workload(NamedTuple):
    """Concurrent requests, each with that many tokens of prompt and of answer."""

    streams: int
    prompt: int
    answer: int
    counts_prompt: bool = False  # in its tokens a second

    def __str__(self) -> str:
        return f"{self.streams} × {self.prompt} → {self.answer}"

    @property
    def num_counted_tokens(self) -> int:
        per_stream = self.prompt + self.answer if self.counts_prompt else self.answer
        return self.streams * per_stream


WORKLOADS = {
    "decoding": Workload(1, 16, 128),
    "prefill": Workload(1, 512, 1, counts_prompt=True),
    "16 streams": Workload(16, 64, 64),
    "long prompt": Workload(1, 2048, 64, counts_prompt=True),
}


async def tokens_per_s(url: str, workload: Workload, prompts: list[list[int]]) -> float:
    """One server's rate on a workload. Raises NybbleError if it did less than the whole work."""
    target = Target(url=api_root(url), endpoint="completions", timeout_s=900, extra_body={"temperature": 0})
    async with open_session(target) as session:
        client = Client(session, target)
        await client.find_model()
        await asyncio.sleep(REST_S)
        start_s = time.perf_counter()
        samples = await asyncio.gather(*(client.send(prompt, workload.answer, start_s) for prompt in prompts))
    for sample in samples:
        if sample.failure and sample.failure.kind != "empty answer":  # a lone token may be half a character
            raise NybbleError(f"{url} failed: {sample.failure.kind} ({sample.failure.detail}).", "See its log.")
        done = None if sample.usage is None else (sample.usage.prompt_tokens, sample.usage.completion_tokens)
        if done != (workload.prompt, workload.answer):
            raise NybbleError(f"{url} reports {done} tokens for {workload}.", "It must send usage and obey ignore_eos.")
    end_s = max(sample.ended_s for sample in samples)
    return workload.num_counted_tokens / (end_s - start_s)


def one_round(urls: list[str], workload: Workload) -> list[float]:
    """Each server's rate on the same new prompts."""
    prompts = [random.choices(TOKEN_IDS, k=workload.prompt) for _ in range(workload.streams)]
    return [asyncio.run(tokens_per_s(url, workload, prompts)) for url in urls]


def run(args: argparse.Namespace) -> None:
    """Print a Markdown table, with a row for each workload."""
    urls = [args.ours, args.peer]
    one_round(urls, Workload(1, 8, 8))  # warms both up
    print("| Requests × prompt → output | nybble | Peer | Ratio | Its range |")
    print("| --- | --- | --- | --- | --- |")
    rounds = {}
    for name in args.workloads:
        pairs = [one_round(urls, WORKLOADS[name]) for _ in range(args.rounds)]
        rounds[name] = pairs
        our_rate = median(ours for ours, _ in pairs)
        peer_rate = median(peer for _, peer in pairs)
        ratios = [ours / peer for ours, peer in pairs]
        ratio_cells = f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {WORKLOADS[name]} | {our_rate:.1f} | {peer_rate:.1f} | {ratio_cells} |", flush=True)
    if args.save:
        args.save.write_text(json.dumps(rounds))


def draw_bars(axes: Any, rounds: dict[str, list[list[float]]], peer_name: str) -> None:
    """Two bars for each workload, whose heights are relative to the peer's rate."""
    for side, (label, color) in enumerate([("nybble", "tab:blue"), (peer_name, "darkgray")]):
        heights = [median(pair[side] / pair[1] for pair in pairs) for pairs in rounds.values()]
        places = [index + 0.4 * side - 0.2 for index in range(len(rounds))]
        rates = [f"{median(pair[side] for pair in pairs):.0f}" for pairs in rounds.values()]
        bars = axes.bar(places, heights, 0.38, label=label, color=color)
        axes.bar_label(bars, rates, fontsize=8)
    axes.set_xticks(range(len(rounds)), list(rounds), fontsize=9)


def plot(args: argparse.Namespace) -> None:
    """Draw a panel for each saved run."""
    with charts.drawing(args.picture, size=(8, 3.4), columns=len(args.runs)) as panels:
        for axes, saved_run in zip(panels, args.runs, strict=True):
            title, _, path = saved_run.rpartition("=")
            draw_bars(axes, json.loads(Path(path).read_text()), args.peer_name)
            axes.set_title(title, fontsize=11)
        panels[0].set_ylabel(f"Times the speed of {args.peer_name}")
        figure = panels[0].figure
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
        figure.text(0.99, 0.04, "Labels are tokens a second", ha="right", fontsize=9, color="dimgray")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running = commands.add_parser("run")
    running.add_argument("--ours", default="http://localhost:8000")
    running.add_argument("--peer", required=True, metavar="URL")
    running.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    running.add_argument("--rounds", type=int, default=5)
    running.add_argument("--save", type=Path, metavar="FILE.json", help="every round's rates, for `plot`")
    running.set_defaults(command=run)
    plotting = commands.add_parser("plot", help="draw saved runs")
    plotting.add_argument("picture", type=Path)
    plotting.add_argument("runs", nargs="+", metavar="TITLE=FILE.json")
    plotting.add_argument("--peer-name", default="the peer")
    plotting.set_defaults(command=plot)
    args = parser.parse_args()
    try:
        args.command(args)
    except NybbleError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
