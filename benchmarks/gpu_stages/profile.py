"""Stage: the kernels of one decode step as the device ran them, with their launch count."""

import json
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile, record_function

from gpu_stages.decode import TIMED_MIXES, captured_steps, write_decode_step
from gpu_stages.job import Job
from gpu_stages.random_model import llama_config
from gpu_stages.runner import TRACE
from gpu_stages.steps import Steps
from nybble_kernels.backend import Backend
from nybble_kernels.reference.backend import ReferenceBackend

_COUNT_TABLE = "One decode step under the profiler. Idle is the time in which no kernel ran."
_LAYER_TABLE = (
    "A layer's worth of kernels from the middle of the step, for one sequence in the recipe's formats, in us. "
    "A gap below 0 is an overlap with the kernels before."
)
_NUM_STEPS = 3  # the last is shown, since the profiler slows the first
_PAUSE_US = 10_000  # around each step: far more than the host's clock and the device's differ by
_STEP = "step"
_MAX_ROWS = 30


class Launch(NamedTuple):
    """A kernel, a copy or a fill on the device. Times are in microseconds."""

    name: str
    start: float
    duration: float
    gap: float  # since all the earlier ones had ended
    grid: list[int]
    registers: int | None


def measure(job: Job) -> None:
    """Profile the main model in each mix of formats."""
    ops = ReferenceBackend() if job.is_rehearsal else job.backend()  # on a CPU, the profiler sees only torch's ops
    for mix_name in TIMED_MIXES:
        with job.attempt(mix_name):
            _profile_model(job, ops, mix_name)
        job.release_memory()


def read_launches(trace: Path, categories: tuple[str, ...]) -> list[Launch]:
    """The launches of the last step in a Chrome trace, timed from the first of them."""
    everything = json.loads(trace.read_text())["traceEvents"]
    marks = [event for event in everything if event.get("cat") == "user_annotation" and event["name"] == _STEP]
    earliest = max(mark["ts"] for mark in marks) - _PAUSE_US / 2
    events = [event for event in everything if event.get("cat") in categories and event["ts"] >= earliest]
    if not events:
        raise RuntimeError("the profiler saw no launch. CUPTI may be missing, or not allowed here")
    events.sort(key=lambda event: event["ts"])
    origin = busy_until = events[0]["ts"]
    launches = []
    for event in events:
        start, details = event["ts"], event.get("args", {})
        launch = Launch(
            name=event["name"],
            start=start - origin,
            duration=event["dur"],
            gap=start - busy_until,
            grid=details.get("grid", []),
            registers=details.get("registers per thread"),
        )
        launches.append(launch)
        busy_until = max(busy_until, start + event["dur"])
    return launches


def _profile_model(job: Job, ops: Backend[Any], mix_name: str) -> None:
    """A layer's launches are those by which the model exceeds one of half its depth, so no kernel's name is assumed."""
    shape = job.sizes.main_model
    half_depth = shape.num_hidden_layers // 2
    config = llama_config(shape, job.sizes.max_model_len)
    half = captured_steps(job, ops, config | {"num_hidden_layers": half_depth}, mix_name)
    whole = captured_steps(job, ops, config, mix_name)
    for num_seqs in job.sizes.decode_batches:
        num_in_half = len(_trace(job, half, num_seqs))
        launches = _trace(job, whole, num_seqs)
        per_layer = (len(launches) - num_in_half) / (shape.num_hidden_layers - half_depth)
        num_outside = len(launches) - per_layer * shape.num_hidden_layers
        first = round(half_depth * per_layer + num_outside / 2)
        layer = launches[first : first + round(per_layer)]
        job.record("detail", mix=mix_name, num_seqs=num_seqs, layer=[launch._asdict() for launch in layer])

        cells = {
            "launches": str(len(launches)),
            "a layer": f"{per_layer:.3g}",
            "us": f"{max(launch.start + launch.duration for launch in launches):.0f}",
            "idle": f"{sum(max(0, launch.gap) for launch in launches):.0f}",
        }
        for column, text in cells.items():
            job.figure(_COUNT_TABLE, f"{mix_name}, batch {num_seqs}", column, text)
        if mix_name == "recipe" and num_seqs == 1:
            _show_layer(job, layer)
            shutil.copyfile(job.scratch / TRACE, job.out / TRACE)


def _trace(job: Job, steps: Steps, num_seqs: int) -> list[Launch]:
    write_decode_step(job, steps, num_seqs)
    steps.replay()
    job.synchronize()
    activities = [ProfilerActivity.CPU] if job.is_rehearsal else [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities) as profiler:
        for _ in range(_NUM_STEPS):
            time.sleep(_PAUSE_US / 1e6)
            with record_function(_STEP):
                steps.replay()
            job.synchronize()
        time.sleep(_PAUSE_US / 1e6)
    profiler.export_chrome_trace(str(job.scratch / TRACE))
    categories = ("cpu_op",) if job.is_rehearsal else ("kernel", "gpu_memcpy", "gpu_memset")
    return read_launches(job.scratch / TRACE, categories)


def _show_layer(job: Job, layer: list[Launch]) -> None:
    for index, launch in enumerate(layer[:_MAX_ROWS], start=1):
        cells = {
            "start": f"{launch.start - layer[0].start:.1f}",
            "duration": f"{launch.duration:.1f}",
            "gap": f"{launch.gap:.1f}",
            "grid": "x".join(map(str, launch.grid)).removesuffix("x1").removesuffix("x1"),
            "registers": str(launch.registers or ""),
        }
        name = launch.name.removeprefix("void ").removeprefix("at::native::")[:28]
        for column, text in cells.items():
            job.figure(_LAYER_TABLE, f"{index} {name}", column, text)
