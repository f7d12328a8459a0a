"""Runs a load test's stages, one after another."""

import asyncio
import contextlib
import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from nybble.bench.arrivals import send_at_rate, send_from_clients
from nybble.bench.client import Client, Sample, open_session, printable
from nybble.bench.memory import read_memory, watch_memory
from nybble.bench.results import Report, Stage, summarize
from nybble.bench.settings import MAX_REQUESTS, Load, Target
from nybble.bench.sweep import highest_rate, next_rate
from nybble_model.errors import NybbleError
from nybble_quantize.data.corpora import Row


async def run(
    report: Report,
    target: Target,
    prompts: Iterator[Row],
    loads: Sequence[Load],
    *,
    max_tokens: int,
    sweep: bool,
    rng: random.Random,
    on_stage: Callable[[Stage], None],
) -> None:
    """Fills in `report` as it goes, so that an interruption keeps the finished stages. A sweep starts at `loads[0]`."""
    _allow_many_sockets()
    async with open_session(target) as session:
        client = Client(session, target, max_tokens)
        report.model = printable(await client.find_model())

        async def send(due_s: float) -> Sample:
            return await client.send(next(prompts), due_s)

        if failure := (await send(time.perf_counter())).failure:  # it warms the server up too
            raise failure.as_error(target.url)
        metrics_url = target.metrics_url or f"{target.url.removesuffix('/v1')}/metrics"
        has_memory = bool(await read_memory(session, metrics_url))
        if target.metrics_url and not has_memory:
            raise NybbleError(f"{metrics_url} gives no memory metric.", "Check --metrics-url, or leave it out.")

        async def run_stage(load: Load) -> Stage:
            done = asyncio.Event()
            watcher = asyncio.create_task(watch_memory(session, metrics_url, done)) if has_memory else None
            start_s = time.perf_counter()
            samples = await (send_at_rate(send, load, rng) if load.kind == "rate" else send_from_clients(send, load))
            seconds = max(sample.ended_s for sample in samples) - start_s
            done.set()
            report.stages.append(
                stage := summarize(load, samples, seconds, report.goals, await watcher if watcher else {})
            )
            on_stage(stage)
            return stage

        if not sweep:
            for load in loads:
                await run_stage(load)
            return
        passed: dict[float, bool] = {}
        rate: float | None = loads[0].level
        while rate and (loads[0].num_requests or rate * loads[0].duration_s <= MAX_REQUESTS):
            stage = await run_stage(replace(loads[0], level=rate))
            passed[rate] = not stage.missed
            report.highest_rate, rate = highest_rate(passed), next_rate(passed)


def _allow_many_sockets() -> None:
    with contextlib.suppress(ValueError, OSError):  # a request that then finds no socket says so
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
