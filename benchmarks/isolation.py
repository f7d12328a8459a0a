"""Checks that no request hurts the other clients, on a server of its own on loopback.

    python benchmarks/isolation.py [--only WORD ...] [--seconds 4] [--model MODEL]

Each case of isolation_cases.py is sent at a tenth of its limit and at its limit, and hangs up if it is not answered in
time. Meanwhile another client sends probes and short chats. The exit status is 1 if one of those waits a second or
fails, if a case gets a 500, or if the server does not come to rest.

The columns: the case's statuses, where - means that it had none yet; the time until it was over; the CPU time of the
HTTP process and its forks, and the most that their memory grew; the worst waits; the time from then until the server
was idle.
"""

import argparse
import asyncio
import bisect
import contextlib
import json
import multiprocessing
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event
from typing import Any

import psutil
from isolation_cases import CASES, CHAT, HELLO, Case, Size, cases_from_schema
from local_server import LocalServer, save_random_model, serving

MAX_WAIT_S = 1
_PATIENCE_S = 120
_PAUSE_S = 0.05  # between two probes, or two chats
_MODEL_SIZES = {"vocab_size": 16384, "max_position_embeddings": 16384}
_BUSY_GAUGES = re.compile(rb"(?m)^nybble_requests_(?:running|waiting) (\S+)$")


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What became of one case, and of the other client."""

    statuses: set[str]
    duration_s: float
    cpu_s: float
    grown_mb: float
    probe_s: float
    chat_s: float
    rest_s: float

    @property
    def is_good(self) -> bool:
        """Whether it meets the targets."""
        return max(self.probe_s, self.chat_s) < MAX_WAIT_S and self.rest_s < _PATIENCE_S and "500" not in self.statuses


def ask(port: int, path: str, body: dict[str, Any] | None = None) -> bytes:
    """The body of the answer to a GET, or with `body` to a POST. Raises OSError unless its status is 200."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_S)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"{path} answered {response.status}.")
        return response.read()


def worst_wait_s(port: int, path: str, body: dict[str, Any] | None, stop: Event) -> float:
    """Repeat a request until told to stop. One that fails has waited for ever."""
    worst_s = 0.0
    while True:
        start_s = time.monotonic()
        try:
            ask(port, path, body)
        except (OSError, HTTPException):
            return float("inf")
        worst_s = max(worst_s, time.monotonic() - start_s)
        if stop.wait(_PAUSE_S):
            return worst_s


def be_other_client(port: int, pipe: Connection) -> None:
    """Between each two messages, time probes and chats. It runs in a process of its own, away from our busy one."""
    with ThreadPoolExecutor(2) as threads:
        while pipe.recv():
            stop = Event()
            probes = threads.submit(worst_wait_s, port, "/health", None, stop)
            chats = threads.submit(worst_wait_s, port, CHAT, {"messages": HELLO, "max_tokens": 2}, stop)
            pipe.recv()
            stop.set()
            pipe.send((probes.result(), chats.result()))


class Meter:
    """Measures the HTTP process together with the forks that it makes for large bodies."""

    def __init__(self, server: LocalServer) -> None:
        self._http = psutil.Process(server.pid)
        self._lasting = set(self._http.children())

    def cpu_s(self) -> float:
        """The CPU time so far, with that of the forks that have ended."""
        return sum(self._http.cpu_times()[:4])

    def memory_mb(self) -> float:
        """The HTTP process's resident memory, and what its forks do not share with it."""
        nbytes = self._http.memory_info().rss
        for fork in self.forks():
            with contextlib.suppress(psutil.Error):
                nbytes += fork.memory_full_info().uss
        return nbytes / 1e6

    def forks(self) -> set[psutil.Process]:
        """The forks that have not ended."""
        found = set()
        for child in set(self._http.children()) - self._lasting:
            with contextlib.suppress(psutil.Error):
                if child.cmdline() == self._http.cmdline():
                    found.add(child)
        return found


async def send(port: int, data: bytes, statuses: set[str]) -> None:
    """Send bytes on a connection, note the status, and read until the server closes it."""

    async def write() -> None:
        with contextlib.suppress(OSError):
            for start in range(0, len(data), 1 << 18):
                writer.write(data[start : start + (1 << 18)])
                await writer.drain()

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writing = asyncio.create_task(write())
    try:
        statuses.add((await reader.readline())[9:12].decode() or "closed")
        while await reader.read(1 << 20):
            pass
    except OSError:
        statuses.add("closed")
    finally:
        writing.cancel()
        writer.transport.abort()


async def send_all(port: int, requests: list[bytes], max_s: float, meter: Meter) -> tuple[set[str], float]:
    """Send requests at once, and hang up after `max_s`. Gives their statuses and the peak of memory."""
    statuses: set[str] = set()
    peak_mb = 0.0
    end_s = time.monotonic() + max_s
    tasks = {asyncio.create_task(send(port, data, statuses)) for data in requests}
    while tasks and time.monotonic() < end_s:
        _, tasks = await asyncio.wait(tasks, timeout=0.1)
        peak_mb = max(peak_mb, meter.memory_mb())
    return statuses or {"-"}, peak_mb


def wait_for_rest_s(port: int, meter: Meter) -> float:
    """How long it takes until the engine has at most the other client's chat, and no fork is left."""
    start_s = time.monotonic()
    while time.monotonic() - start_s < _PATIENCE_S:
        if sum(map(float, _BUSY_GAUGES.findall(ask(port, "/metrics")))) <= 1 and not meter.forks():
            break
        time.sleep(0.05)
    return time.monotonic() - start_s


def run_case(port: int, requests: list[bytes], max_s: float, meter: Meter, other_client: Connection) -> Outcome:
    """Send one case beside the other client."""
    memory_before_mb = meter.memory_mb()
    cpu_before_s = meter.cpu_s()
    other_client.send(True)
    start_s = time.monotonic()
    statuses, peak_mb = asyncio.run(send_all(port, requests, max_s, meter))
    duration_s = time.monotonic() - start_s
    rest_s = wait_for_rest_s(port, meter)
    other_client.send(True)
    probe_s, chat_s = other_client.recv()
    return Outcome(
        statuses=statuses,
        duration_s=duration_s,
        cpu_s=meter.cpu_s() - cpu_before_s,
        grown_mb=max(0, peak_mb - memory_before_mb),
        probe_s=probe_s,
        chat_s=chat_s,
        rest_s=rest_s,
    )


def worst_of(outcomes: list[Outcome]) -> Outcome:
    """The worst of each figure."""
    names = ("duration_s", "cpu_s", "grown_mb", "probe_s", "chat_s", "rest_s")
    figures = {name: max(getattr(outcome, name) for outcome in outcomes) for name in names}
    return Outcome(statuses=set().union(*(outcome.statuses for outcome in outcomes)), **figures)


def describe_model(port: int) -> dict[str, int]:
    """The fields of a `Size` that depend on the model."""
    tokenized = json.loads(ask(port, "/tokenize", {"prompt": "a", "add_special_tokens": False}))

    def is_past_vocabulary(token_id: int) -> bool:
        try:
            ask(port, "/detokenize", {"tokens": [token_id]})
        except OSError:
            return True
        return False

    vocab_size = bisect.bisect_left(range(1 << 20), True, key=is_past_vocabulary)
    return {"context": tokenized["max_model_len"], "vocab_size": vocab_size, "letter_id": tokenized["tokens"][-1]}


def run_all(server: LocalServer, only: list[str], max_s: float) -> bool:
    """Print a line for each case and share. Returns whether all meet the targets."""
    model = describe_model(server.port)
    groups: dict[str, list[Case]] = {name: [case] for name, case in CASES.items()}
    groups |= cases_from_schema(json.loads(ask(server.port, "/openapi.json")))
    meter = Meter(server)
    other_client, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=be_other_client, args=(server.port, theirs), daemon=True).start()

    print(f"{'case':42} share {'statuses':>14}  over s  CPU s  grown MB  probe s  chat s  rest s")
    outcomes = []
    for name, cases in groups.items():
        if only and not any(word in name for word in only):
            continue
        for share in (0.1, 1):
            size = Size(share=share, **model)
            worst = worst_of([run_case(server.port, case(size), max_s, meter, other_client) for case in cases])
            outcomes.append(worst)
            print(
                f"{name:42} {share:5} {' '.join(sorted(worst.statuses)):>14} {worst.duration_s:7.2f} "
                f"{worst.cpu_s:6.2f} {worst.grown_mb:9.0f} {worst.probe_s:8.2f} {worst.chat_s:7.2f} "
                f"{worst.rest_s:7.2f}{'' if worst.is_good else '  MISSED'}",
                flush=True,
            )
    if not outcomes:
        sys.exit("Error: no case has such a name.")
    worst = worst_of(outcomes)
    print(f"The worst wait of a probe was {worst.probe_s:.2f} s, and of another client's chat {worst.chat_s:.2f} s.")
    print(f"Memory grew by at most {worst.grown_mb:.0f} MB, and the HTTP process ends with {meter.memory_mb():.0f} MB.")
    return worst.is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="default: a small random one")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="the cases whose names have one of these")
    parser.add_argument("--seconds", type=float, default=4, help="after which a case hangs up")
    args = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or save_random_model(Path(folder), **_MODEL_SIZES)
        with serving(model, *([] if args.model else ["--threads", "1"])) as server:
            has_held = run_all(server, args.only, args.seconds)
    sys.exit(0 if has_held else 1)


if __name__ == "__main__":
    main()
