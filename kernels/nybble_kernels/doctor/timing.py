"""Times work on a device, without Python's share and without help from the cache."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import make_batch
from nybble_kernels.packing import ceil_div

_LAP_S = 0.01
_GPU_LAP_S = 0.001  # events are exact to a microsecond, and nothing else runs on the card
_MAX_LAPS = 8  # work that outlasts a lap gets fewer


def uncached_bytes(device: torch.device) -> int:
    """The size of a loop's data that outruns the last-level cache, which may keep part of one larger than itself."""
    if device.type == "cuda":
        cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        cache_bytes = _l3_bytes()
    return max(8 * cache_bytes, 256 << 20)


def _l3_bytes() -> int:
    """The total of the L3 caches that this process's cores use, or 0 where the OS is not Linux."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    kilobytes = {}  # by the cores that share the cache
    for cpu in cpus:
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3")
        if (folder / "size").exists():
            sharers = (folder / "shared_cpu_list").read_text()
            kilobytes[sharers] = int((folder / "size").read_text().strip().removesuffix("K"))
    return sum(kilobytes.values()) << 10


def num_copies(device: torch.device, nbytes: int) -> int:
    """How many operands of `nbytes` to cycle through, so that each comes from memory."""
    return ceil_div(uncached_bytes(device), nbytes)


def capture_calls(ops: Backend[Any], calls: Sequence[Callable[[], Tensor]], num_tokens: int) -> Callable[[], Tensor]:
    """A function that replays `calls`, each of which runs ops of a CPU's back end on `num_tokens` rows."""
    batch = make_batch([range(1)] * num_tokens, [[0]] * num_tokens)
    return partial(ops.capture(lambda _: _run_all(calls), batch), batch.size)


def time_ops(ops: Backend[Any], calls: Sequence[Callable[[], Tensor]], num_tokens: int) -> float:
    """Mean seconds of `calls`, each of which runs ops of the back end on `num_tokens` rows."""
    if ops.device.type == "cuda":
        return time_calls(ops.device, calls)
    return time_on_host(capture_calls(ops, calls, num_tokens)) / len(calls)


def time_calls(device: torch.device, calls: Sequence[Callable[[], Tensor]]) -> float:
    """Mean seconds of `calls`. On a GPU they run in a CUDA graph, so they must not wait for the device."""
    if device.type != "cuda":
        return time_on_host(lambda: _run_all(calls)) / len(calls)
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            _run_all(calls)  # compiles, and lets libraries allocate, which they may not do in a capture
        with torch.cuda.graph(graph, stream=stream):
            _run_all(calls)

        def lap(count: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the device busy, so that the first launch is not timed
            start.record()
            for _ in range(count):
                graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return _fastest(lap, _GPU_LAP_S) / len(calls)


def time_on_host(call: Callable[[], object]) -> float:
    """Seconds of a call that has finished when it returns."""
    return _fastest(partial(host_lap, call), _LAP_S)


def host_lap(call: Callable[[], object], count: int) -> float:
    """Seconds of `count` such calls in a row."""
    start = perf_counter()
    for _ in range(count):
        call()
    return perf_counter() - start


def _fastest(lap: Callable[[int], float], lap_s: float) -> float:
    """Seconds of one call in the fastest lap, since other processes only ever slow one down."""
    first_s = lap(1)
    count = max(1, int(lap_s / first_s))
    num_laps = min(_MAX_LAPS, math.ceil(_MAX_LAPS * lap_s / first_s))
    return min(first_s, *(lap(count) / count for _ in range(num_laps)))


def _run_all(calls: Sequence[Callable[[], Tensor]]) -> Tensor:
    """Drops each result, so that the next can reuse its buffer, as in a model, and no two calls are fused."""
    for call in calls[:-1]:
        call()
    return calls[-1]()
