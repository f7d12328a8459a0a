"""Runs a load test's stages, one after another."""

import asyncio
import contextlib
import random
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

from nybble.bench.arrivals import Send, send_at_rate, send_from_clients
from nybble.bench.client import Client, Sample, open_session, printable
from nybble.bench.memory import read_memory, watch_memory
from nybble.bench.prompts import RandomPrompts, file_prompts, local_counter, measure_tokenization
from nybble.bench.results import Report, Stage, summarize
from nybble.bench.settings import BenchConfig, LengthRange, Load, Target
from nybble.bench.sweep import highest_rate, next_rate
from nybble_model.errors import NybbleError
from nybble_quantize.data.corpora import Row

DrawPrompt = Callable[[LengthRange], tuple[Row, int | None]]  # with the tokens that the server should count in it


class LoadTest:
    """One run of `nybble bench`. It fills in `report` as it goes, so that an interruption keeps the finished stages."""

    def __init__(self, config: BenchConfig) -> None:
        self._config = config
        seed = random.randrange(2**32) if config.seed is None else config.seed
        self._arrival_rng = random.Random(seed)
        self._prompt_rng = random.Random(f"prompts {seed}")
        self._answer_rng = random.Random(f"answers {seed}")
        prompt, endpoint = config.prompt, config.target.endpoint
        # Files are read now, so that a bad one is refused before anything is sent.
        self._rows = None if prompt.prompts is None else file_prompts(prompt.prompts, prompt.text_column, endpoint)
        self._count_locally = None if prompt.tokenizer is None else local_counter(prompt.tokenizer, endpoint)
        self._loads = config.load.loads
        settings = _recorded_settings(config, seed)
        self.report = Report(url=config.target.url, settings=settings, goals=list(config.load.goals))

    async def run(self, on_stage: Callable[[Stage], None]) -> None:
        """Measure the prompts, warm the server up, and run the stages. `on_stage` gets each as it ends."""
        target = self._config.target
        _allow_many_sockets()
        async with open_session(target) as session:
            client = Client(session, target)
            self.report.model = printable(await client.find_model())
            draw_prompt = await self._prepare_prompts(client)

            async def send_within(inputs: LengthRange, outputs: LengthRange, due_s: float) -> Sample:
                prompt, expected_tokens = draw_prompt(inputs)
                sample = await client.send(prompt, outputs.draw(self._answer_rng), due_s)
                sample.expected_prompt_tokens = expected_tokens
                return sample

            inputs, outputs = self._config.prompt.input_lengths, self._config.prompt.output_lengths
            send = partial(send_within, inputs, outputs)
            # The longest that a stage may send, so that a context which is too short is found now.
            warm_up = await send_within(inputs.longest, outputs.longest, time.perf_counter())
            if warm_up.failure:
                raise warm_up.failure.as_error(target.url)
            metrics_url = await _find_metrics(session, target)
            loads = self._sweep() if self._config.load.sweep else self._loads
            for load in loads:
                stage = await self._run_stage(load, send, session, metrics_url)
                self.report.stages.append(stage)
                on_stage(stage)

    async def _prepare_prompts(self, client: Client) -> DrawPrompt:
        rows = self._rows
        if rows is not None:
            return lambda _: (next(rows), None)
        tokenization = await measure_tokenization(client, self._config.target.endpoint, self._count_locally)
        self.report.has_measured_words = tokenization.is_measured
        self.report.num_template_tokens = tokenization.num_template_tokens
        return RandomPrompts(self._prompt_rng, self._config.prompt, tokenization).draw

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
    random_shape = {
        "input_len": prompt.input_lengths.to_json(),
        "prefix_len": prompt.prefix_len or 0,
        "num_prefixes": prompt.num_prefixes or 1,
        "tokenizer": prompt.tokenizer,
    }
    return {
        "endpoint": config.target.endpoint,
        "output_len": prompt.output_lengths.to_json(),
        "seed": seed,
        "sweep": config.load.sweep,
        **(random_shape if prompt.prompts is None else {"prompts": prompt.prompts}),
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
