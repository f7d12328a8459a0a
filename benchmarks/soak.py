"""Overloads a server of its own on loopback with mixed, aborted and malformed requests, and checks that it holds.

    python benchmarks/soak.py [--answers 10000] [--overload 10] [--model MODEL]

It measures the capacity for the mix and warms up. Then it alternates, until enough requests have been answered whole,
between a full batch with a queue behind it and a burst. A burst sends requests at random moments at `overload` times
the capacity, whether or not earlier ones have been answered. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import http.client
import itertools
import json
import multiprocessing
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from local_server import save_random_model

NUM_SEQS = 16
SERVE_FLAGS = f"--port 0 --threads 1 --max-model-len 1024 --max-num-seqs {NUM_SEQS} --max-queued-requests 64"
SERVE_FLAGS += " --queue-timeout 5"
PROBES = ("/livez", "/readyz", "/metrics")
PATIENCE_S = 120
# The tests' random Llama, widened until a step costs more than sending its tokens.
MODEL_SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "max_position_embeddings": 1024}
NUM_IN_A_BURST = 200  # enough to fill the queue
NUM_SERVED_BETWEEN_BURSTS = 500

WORDS = "the old road runs past a mill and over water to where nobody lives now é 漢字 🙂".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
DAMAGE = [{"temperature": 9}, {"max_tokens": -1, "max_output_tokens": -1}, {"stop": [""]}, {"model": "absent"}]
GAUGES = re.compile(r"(?m)^vllm:(?:num_requests_running|num_requests_waiting|kv_cache_usage_perc)\{.* (\S+)$")
LAST_EVENT = re.compile(rb"data: \[DONE\]|event: (message_stop|response\.(in)?complete)")


@dataclass(frozen=True, slots=True)
class Job:
    """One request, and what should become of it."""

    path: str
    data: bytes
    is_streamed: bool
    is_malformed: bool
    abort_s: float | None  # 0: as soon as the answer begins


def make_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """The path and the body of a valid request of a random kind."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(3, 60)))
    text = rng.choice(["", " ".join(WORDS * 2)]) + text  # half of them share a prefix
    length = rng.choice([8, 16, 16, 32, 32, 64, rng.randint(1, 256)])
    chat = {"messages": [{"role": "user", "content": text}]}
    json_format = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    tools = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}
    path, fields = rng.choice(
        [
            ("/v1/completions", {"prompt": text}),
            ("/v1/completions", {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"stop": ["mill and"], "presence_penalty": 1}),
            ("/v1/chat/completions", chat | tools | {"tool_choice": rng.choice(["auto", "required"])}),
            ("/v1/chat/completions", chat | json_format),
            ("/v1/responses", {"input": text, "max_output_tokens": length}),
            ("/v1/messages", chat),
        ]
    )
    return path, {**fields, "max_tokens": length, "ignore_eos": True, "stream": rng.random() < 0.5}


def make_job(rng: random.Random) -> Job:
    """A random job. A tenth are malformed, and a fifth are to be aborted."""
    path, body = make_request(rng)
    data = json.dumps(body).encode()
    fate = rng.random()
    is_malformed = fate < 0.1
    is_aborted = fate > 0.8
    if is_malformed:
        not_json = [data[:-9], b"\xff" + data, b"[" * 999]
        bad_values = [json.dumps(body | damage).encode() for damage in DAMAGE]
        data = rng.choice(not_json + bad_values)
    abort_s = rng.choice([0, rng.random()]) if body["stream"] else rng.random()
    return Job(path, data, body["stream"], is_malformed, abort_s if is_aborted else None)


async def run_job(port: int, job: Job) -> str:
    """Send a job, and say what became of it. A fault begins with FAULT."""
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            lines = f"POST {job.path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(job.data)}"
            writer.write(lines.encode() + b"\r\n\r\n" + job.data)
            async with asyncio.timeout(job.abort_s or PATIENCE_S):
                head = await reader.readuntil(b"\r\n\r\n")
                status = int(head.split()[1])
                if job.abort_s == 0 and status == 200:
                    return "aborted"
                return judge(job, status, head, await reader.read())
    except TimeoutError:
        return "aborted" if job.abort_s else "FAULT: no answer"
    except (OSError, EOFError, ValueError) as error:
        return f"FAULT: {type(error).__name__}"


def judge(job: Job, status: int, head: bytes, body: bytes) -> str:
    """The outcome of a job that got this response: a whole answer, a due refusal or a fault."""
    if status == 200 and not job.is_malformed:
        if job.is_streamed:
            is_whole = LAST_EVENT.search(body) is not None and b'"error":{' not in body
        else:
            is_whole = "usage" in json.loads(body)
        return "answered" if is_whole else "FAULT: a cut answer"
    is_for_load = status in (429, 503) and b"retry-after:" in head.lower()
    is_for_damage = status in (400, 404) and job.is_malformed
    if (is_for_load or is_for_damage) and "error" in json.loads(body):
        return f"refused with {status}"
    return f"FAULT: status {status}"


async def saturate(port: int, jobs: Iterator[Job], count: int) -> Counter[str]:
    """The outcomes of jobs that enough clients send to keep the batch full, each waiting for its answer."""
    some = itertools.islice(jobs, count)
    outcomes: Counter[str] = Counter()

    async def client() -> None:
        for job in some:
            outcome = await run_job(port, job)
            outcomes[outcome] += 1

    await asyncio.gather(*(client() for _ in range(2 * NUM_SEQS)))
    return outcomes


async def burst(port: int, jobs: Iterator[Job], rate: float) -> Counter[str]:
    """The outcomes of jobs that are sent at random moments, `rate` a second."""
    rng = random.Random(1)
    tasks = []
    due_s = time.monotonic()
    for job in itertools.islice(jobs, NUM_IN_A_BURST):
        due_s += rng.expovariate(rate)
        await asyncio.sleep(due_s - time.monotonic())
        tasks.append(asyncio.create_task(run_job(port, job)))
    return Counter(await asyncio.gather(*tasks))


async def load(port: int, jobs: Iterator[Job], num_answers: int, burst_rate: float) -> Counter[str]:
    """Alternate between saturation and bursts until so many jobs are answered, or a round answers none."""
    outcomes: Counter[str] = Counter()
    while outcomes["answered"] < num_answers:
        served = await saturate(port, jobs, min(NUM_SERVED_BETWEEN_BURSTS, num_answers))
        outcomes += served + await burst(port, jobs, burst_rate)
        if not served["answered"]:
            break
    return outcomes


def get(port: int, path: str) -> tuple[int, str]:
    """The status and the text of a GET."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def probe(port: int, pipe: Connection) -> None:
    """Time the probes until told to stop. It runs in a process of its own, away from our busy event loop."""
    results = []
    for path in itertools.cycle(PROBES):
        start_s = time.monotonic()
        status, _ = get(port, path)
        results.append((status, time.monotonic() - start_s))
        if pipe.poll(0.02) and len(results) > 1:
            break
    pipe.send(results)


def settle(server: subprocess.Popen[bytes], port: int) -> tuple[float, int]:
    """Once idle: what is left of the three gauges, and the resident memory of all the server's processes."""
    for _ in range(100):
        _, metrics = get(port, "/metrics")
        running, waiting, usage = map(float, GAUGES.findall(metrics))
        left = running + waiting + usage
        if left == 0:
            break
        time.sleep(0.1)
    root = psutil.Process(server.pid)
    return left, sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))


def wait_for_port(server: subprocess.Popen[bytes], log: Path) -> int:
    """The port that the server logs once it is ready. If it ends first, so does this script, with the log."""
    while server.poll() is None:
        ready = re.search(r"Ready: .*:(\d+)/v1", log.read_text())
        if ready:
            return int(ready[1])
        time.sleep(0.1)
    sys.exit(log.read_text())


def soak(server: subprocess.Popen[bytes], log: Path, num_answers: int, overload: float) -> bool:
    """Warm up, load the server, and print each target. Returns whether all were met."""
    port = wait_for_port(server, log)
    rng = random.Random(0)
    jobs = (make_job(rng) for _ in itertools.count())
    asyncio.run(saturate(port, jobs, 100))  # first uses cost more
    start_s = time.monotonic()
    capacity = asyncio.run(saturate(port, jobs, 300)).total() / (time.monotonic() - start_s)
    asyncio.run(load(port, jobs, num_answers // 10, overload * capacity))
    _, warm_bytes = settle(server, port)

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=probe, args=(port, theirs), daemon=True).start()
    theirs.close()
    start_s = time.monotonic()
    outcomes = asyncio.run(load(port, jobs, num_answers, overload * capacity))
    duration_s = time.monotonic() - start_s
    ours.send(None)
    statuses, times_s = zip(*ours.recv(), strict=True)
    left, end_bytes = settle(server, port)

    print(
        f"{outcomes.total()} requests in {duration_s:.0f} s, with bursts at {overload:g} times {capacity:.1f} a second"
    )
    for outcome, number in outcomes.most_common():
        print(f"{number:8} {outcome}")
    num_faults = sum(number for outcome, number in outcomes.items() if outcome.startswith("FAULT"))
    num_errors = len(re.findall(r" ERROR |status=500", log.read_text()))
    growth = end_bytes / warm_bytes - 1
    slow_ms = 1000 * statistics.quantiles(times_s, n=100, method="inclusive")[-1]
    memory = f"{warm_bytes / 1e6:.0f} MB resident after warm-up, {end_bytes / 1e6:.0f} MB at the end ({growth:+.1%})"
    median_ms = 1000 * statistics.median(times_s)
    targets = {
        f"{outcomes['answered']} requests answered whole": outcomes["answered"] >= num_answers,
        f"{num_faults} requests with neither an answer nor a clean refusal": num_faults == 0,
        f"{num_errors} errors in the server's log": num_errors == 0,
        f"{left:g} left of the running, waiting and KV gauges when idle": left == 0,
        memory: abs(growth) <= 0.05,
        f"{len(times_s)} probes: median {median_ms:.1f} ms, p99 {slow_ms:.1f} ms": slow_ms <= 100,
        f"{len(statuses) - statuses.count(200)} probes failed": set(statuses) == {200},
    }
    for line, is_met in targets.items():
        print(f"{'ok' if is_met else 'MISSED':>8} {line}")
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="default: a small random one")
    parser.add_argument("--answers", type=int, default=10_000)
    parser.add_argument("--overload", type=float, default=10)
    args = parser.parse_args()
    if args.answers < 100 or not args.overload > 0:
        parser.error("use at least 100 answers, and an overload above 0")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        if not args.model:
            save_random_model(Path(folder), **MODEL_SIZES)
        command = [sys.executable, "-m", "nybble", "serve", args.model or folder, *SERVE_FLAGS.split()]
        with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                has_held = soak(server, log, args.answers, args.overload)
            finally:
                server.terminate()
    sys.exit(0 if has_held else 1)


if __name__ == "__main__":
    main()
