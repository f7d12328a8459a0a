"""Times work on a device, without Python's share and without help from the cache."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import BatchSize, make_batch
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.memory import map_bytes
from nybble_kernels.packing import ceil_div

_LAP_S = 0.01
_MAX_LAPS = 8
_BUDGET_S = 0.08  # slow work gets fewer laps


def uncached_bytes(device: torch.device) -> int:
    """Enough to outrun the last-level cache, which may keep part of a loop that is larger than itself."""
    if device.type == "cuda":
        cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        sizes = (Path(f"/sys/devices/system/cpu/cpu{cpu}/cache/index3/size") for cpu in cpus)
        slices = {size.with_name("shared_cpu_list").read_text(): size.read_text() for size in sizes if size.exists()}
        cache_bytes = sum(int(text.strip().removesuffix("K")) << 10 for text in slices.values())
    return max(8 * cache_bytes, 256 << 20)


def num_copies(device: torch.device, nbytes: int) -> int:
    """How many operands of `nbytes` to cycle through, so that each comes from memory."""
    return ceil_div(uncached_bytes(device), nbytes)


@cache
def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of a few ways to stream through memory. A CPU uses as many threads as torch has."""
    if device.type != "cuda":
        ops = CpuBackend(num_threads=torch.get_num_threads())
        data = map_bytes(2 * uncached_bytes(device), huge_pages=True).fill_(1)  # as the back end keeps its weights
        return max(rate(partial(ops.read_memory, data, *way)) for way in product((1, 4, 8), (0, 512)))
    data = torch.ones(uncached_bytes(device) // 2, device=device)
    a, b = data.chunk(2)
    ways: list[Callable[[], Tensor]] = [data.sum, lambda: a.dot(b), lambda: a.copy_(b)]
    return data.nbytes / min(time_calls(device, [way]) for way in ways)


def rate(work: Callable[[], int]) -> float:
    """Units a second, for host work that returns how many it did."""
    return work() / time_on_host(work)


def time_ops(ops: Backend[Any], calls: Sequence[Callable[[], Tensor]], num_tokens: int) -> float:
    """Mean seconds of `calls`, each of which runs ops of the back end on `num_tokens` rows."""
    if ops.device.type == "cuda":
        return time_calls(ops.device, calls)
    replay = ops.capture(lambda _: _run_all(calls), make_batch([range(1)] * num_tokens, [[0]] * num_tokens))
    size = BatchSize(num_tokens=num_tokens, num_seqs=num_tokens, num_logits=num_tokens)
    return time_on_host(lambda: replay(size)) / len(calls)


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

        return _fastest(lap) / len(calls)


def time_on_host(call: Callable[[], object]) -> float:
    """Seconds of a call that has finished when it returns."""

    def lap(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return time.perf_counter() - start

    return _fastest(lap)


def _fastest(lap: Callable[[int], float]) -> float:
    """The fastest lap counts, since other processes only ever slow one down."""
    first_s = lap(1)
    count = max(1, int(_LAP_S / first_s))
    num_laps = min(_MAX_LAPS, math.ceil(_BUDGET_S / first_s))
    return min(first_s, *(lap(count) / count for _ in range(num_laps)))


def _run_all(calls: Sequence[Callable[[], Tensor]]) -> Tensor:
    """Each result is dropped at once, so that the next can reuse its buffer, as in a model."""
    for call in calls[:-1]:
        call()
    return calls[-1]()
