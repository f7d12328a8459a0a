"""Stage: a random model in the default recipe's formats, served over HTTP under `nybble bench`."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from local_server import LocalServer, serving
from prometheus_client.parser import text_string_to_metric_families

from gpu_stages.job import Job
from gpu_stages.random_checkpoint import write_packed
from gpu_stages.random_model import llama_config
from nybble_kernels.doctor.shapes import MIXES

_TABLE = "`nybble bench {}`, with top-p sampling. Times are medians, in ms."
# A random model that is decoded greedily soon repeats itself, and draft tokens would then flatter it.
_SAMPLING = json.dumps({"temperature": 0.8, "top_p": 0.95})
_MAX_MESSAGE = 170  # characters of a line of the server's log
_MEMORY_TOLERANCE = 0.02  # of the driver's figure


def prepare(job: Job) -> None:
    """Write the checkpoint."""
    config = llama_config(job.sizes.main_model, job.sizes.max_model_len, job.dtype_name)
    write_packed(_folder(job), config, MIXES["recipe"], job.device)


def measure(job: Job) -> None:
    """Serve it with the default settings. If a check of the start-up refuses it, that fails, and the rest goes on."""
    with job.attempt("starting"):
        _serve(job, "one device")
        return
    if "--no-verify" in job.log_path.read_text(errors="replace"):
        with job.attempt("starting with --no-verify"):
            _serve(job, "one device with --no-verify", "--no-verify")


@contextlib.contextmanager
def started(job: Job, name: str, *flags: str) -> Iterator[LocalServer]:
    """A server of the stage's checkpoint that has given its first answer. Its start-up log goes in the report."""
    device_flags = ["--device=cpu", "--threads=1"] if job.is_rehearsal else ["--device=cuda"]
    job.log(f"starting a server on {name}")
    num_earlier_lines = len(_log_lines(job))
    start_s = time.monotonic()
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(serving(_folder(job), *device_flags, *flags, show_log=True))
        except SystemExit:
            last_lines = _log_lines(job)[num_earlier_lines:][-2:]
            raise RuntimeError(f"the server ended: {' / '.join(last_lines)}") from None
        seconds = time.monotonic() - start_s
        job.check(f"ready on {name}", None, seconds=seconds)
        text = f"On {name}, the {job.sizes.main_name} model gave its first answer {seconds:.0f} s after the launch."
        messages = [line.partition(" INFO ")[2] for line in _log_lines(job)[num_earlier_lines:]]
        if job.stage == "serve":  # several ranks would fill the page
            text += "".join(f"\n- {message[:_MAX_MESSAGE]}" for message in messages if message)
        job.note(text)
        yield server


def bench(job: Job, server: LocalServer, row_prefix: str) -> None:
    """Put the server under each load, and check that no request fails."""
    flags = [*job.sizes.bench_flags.split(), "--endpoint", "completions", "--extra-body", _SAMPLING, "--json"]
    command = [sys.executable, "-m", "nybble", "bench", "--url", f"http://127.0.0.1:{server.port}", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    print(run.stderr)
    if not run.stdout:
        raise RuntimeError(run.stderr)
    table = _TABLE.format(job.sizes.bench_flags)
    for load in json.loads(run.stdout)["stages"]:
        row = f"{row_prefix}{load['level']:g} at once"
        job.check(row, f"{load['failed']} requests failed: {load['errors']}" if load["failed"] else None)
        job.figure(table, row, "requests", str(load["succeeded"]), load=load)
        job.figure(table, row, "output tokens/s", f"{load['output_tokens_per_s']:.0f}")
        for latency, column in (("ttft", "first token"), ("itl", "between tokens")):
            if load["latency_ms"][latency]:
                job.figure(table, row, column, f"{load['latency_ms'][latency]['p50']:.2f}")


def _serve(job: Job, name: str, *flags: str) -> None:
    with started(job, name, *flags) as server:
        with job.attempt("nybble bench"):
            bench(job, server, "")
        with job.attempt("memory"):
            _compare_memory(job, server)


def _log_lines(job: Job) -> list[str]:
    """The log so far, without the servers' lines for requests."""
    lines = job.log_path.read_text(errors="replace").splitlines()
    return [line for line in lines if line.strip() and "request_id=" not in line]


def _folder(job: Job) -> Path:
    return job.scratch / f"{job.stage}-model"


def _driver_bytes(job: Job) -> int:
    """The memory in use on the card, by nvidia-smi, which takes none itself."""
    card = f"GPU-{torch.cuda.get_device_properties(job.device).uuid}"
    command = ["nvidia-smi", f"--id={card}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout) << 20


def _compare_memory(job: Job, server: LocalServer) -> None:
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    by_use: Counter[str] = Counter()
    for family in families:
        for sample in family.samples:
            if sample.name == "nybble_memory_bytes":
                by_use[sample.labels["use"]] += int(sample.value)
    uses = ", ".join(f"{use} {nbytes / 1e9:.2f}" for use, nbytes in by_use.items())
    text = f"Memory in GB by the metrics: {by_use.total() / 1e9:.2f} ({uses})."
    if job.is_rehearsal:
        job.check("memory metrics", None if by_use["weights"] else "they count no weights")
        job.note(text)
        return
    used_bytes = _driver_bytes(job)
    text += f" By the driver: {used_bytes / 1e9:.2f}."
    job.note(text, metrics_bytes=by_use, driver_bytes=used_bytes)
    gap = abs(by_use.total() - used_bytes) / used_bytes
    job.check("memory metrics", None if gap <= _MEMORY_TOLERANCE else f"they are {gap:.1%} from the driver's figure")
