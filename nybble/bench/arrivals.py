"""Decides when each request of a stage is sent."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Coroutine

from nybble.bench.client import Sample
from nybble.bench.settings import MAX_REQUESTS, Load

Send = Callable[[float], Coroutine[None, None, Sample]]  # takes the moment at which the request was due

_BACK_OFF_S = 0.1  # after a failure, or a server that refuses at once would be asked in a tight loop


def poisson_times(rng: random.Random, rate: float, count: int) -> list[float]:
    """The times of `count` Poisson arrivals.

    Given its count, a Poisson process is so many uniform points. So a short stage still has the rate asked for.
    """
    return sorted(rng.uniform(0, count / rate) for _ in range(count))


async def send_at_rate(send: Send, load: Load, rng: random.Random) -> list[Sample]:
    """An open loop. The timetable is fixed beforehand, so no answer can delay a later request."""
    times_s = poisson_times(rng, load.level, load.num_arrivals)
    start_s = time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for offset_s in times_s:
            await asyncio.sleep(start_s + offset_s - time.perf_counter())
            due_s = min(start_s + offset_s, time.perf_counter())  # a timer may wake a little early
            tasks.append(group.create_task(send(due_s)))
    return [task.result() for task in tasks]


async def send_from_clients(send: Send, load: Load) -> list[Sample]:
    """A closed loop: each client sends its next request when it has the last answer."""
    deadline_s = time.perf_counter() + load.duration_s
    numbers = itertools.count()  # of the requests of all clients
    samples = []

    async def client() -> None:
        while next(numbers) < (load.num_requests or MAX_REQUESTS):
            sample = await send(time.perf_counter())
            samples.append(sample)
            if sample.failure:
                await asyncio.sleep(_BACK_OFF_S)
            if not load.num_requests and time.perf_counter() >= deadline_s:
                return

    await asyncio.gather(*(client() for _ in range(int(load.level))))
    return sorted(samples, key=lambda sample: sample.due_s)
