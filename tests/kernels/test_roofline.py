"""The CPU's gauge, on a simulated machine whose clock only the work moves."""

from statistics import median

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor import roofline, timing
from nybble_kernels.doctor.roofline import CpuGauge, ReadPattern

LAP_BYTES = 400e6  # 10 ms at the slower of the two bandwidths


class DriftingMachine:
    """Its bandwidth doubles and halves every 0.15 s, and only one pattern of reads reaches it."""

    device = torch.device("cpu")
    prefetch_bytes = 1536

    def __init__(self, best):
        self.best, self.now_s = best, 0.0

    def read(self, nbytes, efficiency=1.0):
        bandwidth = 80e9 if int(self.now_s / 0.15) % 2 else 40e9
        self.now_s += nbytes / (bandwidth * efficiency)
        return nbytes

    def read_memory(self, data, *pattern):
        return self.read(LAP_BYTES * data.nbytes / 2048, 1.0 if pattern == self.best else 0.7)

    def multiply_in_registers(self):
        self.now_s += 1e-3
        return 1e9


@pytest.mark.parametrize("best", [ReadPattern(4, 1536), ReadPattern(8, 4096), ReadPattern(1, 0)])
def test_work_at_the_speed_of_a_drifting_memory_reaches_the_roofline_and_no_more(monkeypatch, best):
    machine = DriftingMachine(best)
    monkeypatch.setattr(timing, "uncached_bytes", lambda device: 1024)
    for module in (roofline, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: machine.now_s)
    gauge, shares = CpuGauge(machine), []
    for _ in range(5):
        seconds, limits = gauge.time(lambda: machine.read(LAP_BYTES))
        shares.append(limits.least_seconds(LAP_BYTES, 0) / seconds)
    assert best in gauge.patterns
    assert median(shares) == pytest.approx(1)


@pytest.mark.parametrize("num_streams", range(1, 9))
def test_the_gauge_counts_most_of_its_buffer_and_never_more(native, num_streams):
    data = torch.ones((16 << 20) + 77, dtype=torch.uint8)
    nbytes = CpuBackend(num_threads=2, native=native).read_memory(data, num_streams, 512)
    assert 0.9 * data.nbytes < nbytes <= data.nbytes
