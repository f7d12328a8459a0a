"""Measures the limits that kernels are held against: memory bandwidth and, on a CPU, the peak rate of arithmetic."""

from collections.abc import Callable
from functools import cache
from itertools import cycle, product
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.memory import map_bytes
from nybble_kernels.doctor import timing

_STREAMS = (1, 2, 4, 6, 8)
_PREFETCH_BYTES = (0, 256, 512, 1024, 2048, 4096)
_NUM_TRIALS = 3  # of each pattern
_NUM_PATTERNS = 3  # that take turns afterwards, since the trials are noisy and the best can change with the load
_NUM_LAPS = 3  # of the work that is held against the roofline
_LAP_S = 0.01  # about as long as one read of the gauge's buffer


class Roofline(NamedTuple):
    """What a CPU can do in a second."""

    bytes_per_s: float  # read from memory
    operations_per_s: float  # multiplies plus adds of bytes

    def least_seconds(self, nbytes: float, operations: float) -> float:
        """The time that the tighter of the two limits allows for some work."""
        return max(nbytes / self.bytes_per_s, operations / self.operations_per_s)


class ReadPattern(NamedTuple):
    """A way for each thread to read memory."""

    num_streams: int
    prefetch_bytes: int  # 0 leaves prefetching to the hardware


class CpuGauge:
    """Measures a CPU's roofline, on the threads of the back end whose kernels are held against it.

    Two things make a naive gauge too low. The rate depends on the pattern of reads, and the best pattern on the CPU,
    so the gauge tries many, the matmuls' own included. And on a shared host the rate can double or halve within a
    second, so it is measured immediately before and after each lap of the work.
    """

    def __init__(self, ops: CpuBackend) -> None:
        self._ops = ops
        nbytes = 2 * timing.uncached_bytes(ops.device)
        self._data = map_bytes(nbytes, huge_pages=True).fill_(1)  # huge pages, as the weights have
        self.patterns = self._fastest_patterns()

    def bandwidth(self) -> float:
        """The bytes a second that memory delivers now."""
        return max(self._read(self._data, pattern) for pattern in self.patterns)

    def time(self, work: Callable[[], object]) -> tuple[float, Roofline]:
        """The seconds of `work` in its fastest lap, and the highest roofline of the laps on either side of those."""
        count = max(1, round(_LAP_S / timing.host_lap(work, 1)))
        patterns = cycle(self.patterns)
        rooflines = [self._measure(next(patterns))]
        seconds = []
        for _ in range(_NUM_LAPS):
            seconds.append(timing.host_lap(work, count) / count)
            rooflines.append(self._measure(next(patterns)))
        bandwidths, peaks = zip(*rooflines, strict=True)
        return min(seconds), Roofline(max(bandwidths), max(peaks))

    def _fastest_patterns(self) -> list[ReadPattern]:
        """Each trial is scored against a read in the matmuls' pattern just before it, which cancels the drift."""
        yardstick = ReadPattern(4, self._ops.prefetch_bytes)
        distances = sorted({*_PREFETCH_BYTES, yardstick.prefetch_bytes})
        scores: dict[ReadPattern, list[float]] = {ReadPattern(*pair): [] for pair in product(_STREAMS, distances)}
        parts = cycle(self._data.chunk(8))  # short reads, of which none finds its bytes in the cache
        for _ in range(_NUM_TRIALS):
            for pattern, ratios in scores.items():
                yardstick_rate = self._read(next(parts), yardstick)
                ratios.append(self._read(next(parts), pattern) / yardstick_rate)
        ranked = sorted(scores, key=lambda pattern: median(scores[pattern]), reverse=True)
        return ranked[:_NUM_PATTERNS]

    def _measure(self, pattern: ReadPattern) -> Roofline:
        return Roofline(self._read(self._data, pattern), _rate(self._ops.multiply_in_registers))

    def _read(self, data: Tensor, pattern: ReadPattern) -> float:
        return _rate(lambda: self._ops.read_memory(data, *pattern))


def _rate(work: Callable[[], int]) -> float:
    """Units a second, for work that returns how many it did."""
    start = perf_counter()
    units = work()
    return units / (perf_counter() - start)


@cache
def memory_bandwidth(device: torch.device) -> float:
    """A device's bandwidth in bytes a second, at this moment. A CPU uses as many threads as torch has."""
    if device.type != "cuda":
        return CpuGauge(CpuBackend(num_threads=torch.get_num_threads())).bandwidth()
    data = torch.ones(timing.uncached_bytes(device) // 2, device=device)
    a, b = data.chunk(2)
    ways: list[Callable[[], Tensor]] = [data.sum, lambda: a.dot(b), lambda: a.copy_(b)]
    return data.nbytes / min(timing.time_calls(device, [way]) for way in ways)
