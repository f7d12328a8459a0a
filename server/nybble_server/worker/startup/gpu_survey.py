"""Measures this machine's GPUs.

It runs as a process of its own, because looking at a GPU takes memory on it until the process ends, and most of
them may go unused.
"""

import subprocess
import sys
import time
from itertools import pairwise

import msgspec
import torch

from nybble_model.errors import NybbleError
from nybble_model.gpus import runs_triton_kernels
from nybble_server.worker.memory_meter import MemoryMeter

# PCIe 5 x16 carries at most 64 GB/s each way, so anything faster is NVLink.
FAST_LINK_BYTES_PER_S = 70e9
_COPY_BYTES = 1 << 27
_MIN_BYTES_TO_TIME = 4 * _COPY_BYTES  # a fuller GPU is left out of the copies


class Survey(msgspec.Struct, frozen=True):
    """The memory that each GPU has for us, and the speed of the links between them."""

    usable_bytes: list[int]
    link_bytes_per_s: float  # the slowest between neighbours


def survey_gpus(memory_share: float) -> Survey:
    """Measure all visible GPUs, counting `memory_share` of each."""
    done = subprocess.run([sys.executable, "-P", "-m", __name__, str(memory_share)], capture_output=True, check=False)
    if done.returncode:
        reason = (done.stderr.decode(errors="replace").strip() or "no message").splitlines()[-1]
        raise NybbleError(f"Cannot measure the GPUs: {reason}.", "Pass --tensor-parallel-size to choose yourself.")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Survey)


def _usable_bytes(device: torch.device, memory_share: float) -> int:
    if not runs_triton_kernels(device):  # such as an old card that drives the screen
        return 0
    try:
        return MemoryMeter(device).usable_bytes(memory_share)
    except RuntimeError:  # too full to be looked at, or in another process's exclusive use
        return 0


def _copy_speed(source: torch.device, target: torch.device) -> float:
    data = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=source)
    copy = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=target)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        copy.copy_(data)
        torch.cuda.synchronize(source)
        torch.cuda.synchronize(target)
        seconds.append(time.perf_counter() - started)
    return data.nbytes / min(seconds)


if __name__ == "__main__":
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    usable = [_usable_bytes(device, float(sys.argv[1])) for device in devices]
    roomy = [device for device, nbytes in zip(devices, usable, strict=True) if nbytes > _MIN_BYTES_TO_TIME]
    speed = min((_copy_speed(*pair) for pair in pairwise(roomy)), default=0.0)
    print(msgspec.json.encode(Survey(usable, speed)).decode())
