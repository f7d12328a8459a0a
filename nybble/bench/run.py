"""Runs a load test's stages, one after another."""

import asyncio
import contextlib
import random
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import aiohttp

from nybble.bench.arrivals import Send, send_at_rate, send_from_clients
from nybble.bench.client import Client, Sample, open_session, printable
from nybble.bench.memory import read_memory, watch_memory
from nybble.bench.prompts import file_prompts, random_prompts
from nybble.bench.results import Report, Stage, summarize
from nybble.bench.settings import BenchConfig, Load, Target
from nybble.bench.sweep import highest_rate, next_rate
from nybble_model.errors import NybbleError


class LoadTest:
    """One run of `nybble bench`. It fills in `report` as it goes, so that an interruption keeps the finished stages."""

    def __init__(self, config: BenchConfig) -> None:
        self._config = config
        seed = random.randrange(2**32) if config.seed is None else config.seed
        self._arrival_rng = random.Random(seed)
        if config.prompt.prompts is None:
            self._prompts = random_prompts(random.Random(f"prompts {seed}"), **config.prompt.random_shape)
        else:
            self._prompts = file_prompts(config.prompt.prompts, config.target.endpoint)
        self._loads = config.load.loads
        settings = _recorded_settings(config, seed)
        self.report = Report(url=config.target.url, settings=settings, goals=list(config.load.goals))

    async def run(self, on_stage: Callable[[Stage], None]) -> None:
        """Check the server with one request, and then run the stages. `on_stage` gets each as it ends."""
        target = self._config.target
        _allow_many_sockets()
        async with open_session(target) as session:
            client = Client(session, target, self._config.prompt.output_len)
            self.report.model = printable(await client.find_model())

            async def send(due_s: float) -> Sample:
                return await client.send(next(self._prompts), due_s)

            warm_up = await send(time.perf_counter())
            if warm_up.failure:
                raise warm_up.failure.as_error(target.url)
            metrics_url = await _find_metrics(session, target)
            loads = self._sweep() if self._config.load.sweep else self._loads
            for load in loads:
                stage = await self._run_stage(load, send, session, metrics_url)
                self.report.stages.append(stage)
                on_stage(stage)

    async def _run_stage(
        self, load: Load, send: Send, session: aiohttp.ClientSession, metrics_url: str | None
    ) -> Stage:
        done = asyncio.Event()
        watcher = asyncio.create_task(watch_memory(session, metrics_url, done)) if metrics_url else None
        start_s = time.perf_counter()
        if load.kind == "rate":
            samples = await send_at_rate(send, load, self._arrival_rng)
        else:
            samples = await send_from_clients(send, load)
        seconds = max(sample.ended_s for sample in samples) - start_s
        done.set()
        peak_memory_bytes = await watcher if watcher else {}
        return summarize(load, samples, seconds, self.report.goals, peak_memory_bytes)

    def _sweep(self) -> Iterator[Load]:
        """Yield each load of the search. The caller adds its stage to the report before asking for the next."""
        (first,) = self._loads
        passed: dict[float, bool] = {}
        rate: float | None = first.level
        while rate is not None and first.allows_rate(rate):
            yield replace(first, level=rate)
            passed[rate] = not self.report.stages[-1].missed
            self.report.highest_rate = highest_rate(passed)
            rate = next_rate(passed)


def _recorded_settings(config: BenchConfig, seed: int) -> dict[str, Any]:
    """What a report says of how it was made. The key is not among it."""
    prompt = config.prompt
    return {
        "endpoint": config.target.endpoint,
        "output_len": prompt.output_len,
        "seed": seed,
        "sweep": config.load.sweep,
        **(prompt.random_shape if prompt.prompts is None else {"prompts": prompt.prompts}),
        "extra_body": config.target.extra_body or {},
    }


async def _find_metrics(session: aiohttp.ClientSession, target: Target) -> str | None:
    """The address at which the server reports its memory, if it does."""
    url = target.metrics_url or f"{target.url.removesuffix('/v1')}/metrics"
    if await read_memory(session, url):
        return url
    if target.metrics_url:
        raise NybbleError(f"{url} gives no memory metric.", "Check --metrics-url, or leave it out.")
    return None


def _allow_many_sockets() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a request that then finds no socket says so
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
