"""Watches a server's memory through its Prometheus metrics."""

import asyncio
import contextlib
import math
from collections import defaultdict

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from nybble.bench.client import printable

PROCESS = "HTTP process"
_NAMES = ("nybble_memory_bytes{", "process_resident_memory_bytes")
_INTERVAL_S = 1


async def read_memory(session: aiohttp.ClientSession, url: str) -> dict[str, int]:
    """The bytes that each rank and the HTTP process hold now. It is empty if the server does not say."""
    places: dict[str, int] = defaultdict(int)
    with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, LookupError):
        async with session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=5)) as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith(_NAMES)]
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                place = PROCESS
                if sample.name == "nybble_memory_bytes":
                    place = f"rank {sample.labels['rank']} ({sample.labels['device']})"
                places[printable(place)] += int(sample.value) if math.isfinite(sample.value) else 0
    return dict(places)


async def watch_memory(session: aiohttp.ClientSession, url: str, done: asyncio.Event) -> dict[str, int]:
    """The peak bytes of each rank and of the HTTP process, sampled until just after `done` is set."""
    peaks: dict[str, int] = {}
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), _INTERVAL_S)
        for place, nbytes in (await read_memory(session, url)).items():
            peaks[place] = max(nbytes, peaks.get(place, 0))
        if done.is_set():
            return peaks
