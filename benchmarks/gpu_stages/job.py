"""What a stage's function is given, and the entry point of the process that calls it."""

import contextlib
import faulthandler
import gc
import json
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from gpu_stages.records import append_record
from gpu_stages.sizes import REAL, TOY, Sizes
from nybble_kernels.backend import Backend
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor import timing
from nybble_kernels.doctor.checks import scaled_error, summarize
from nybble_kernels.doctor.roofline import memory_bandwidth
from nybble_kernels.triton.backend import TritonBackend

T = TypeVar("T")


@dataclass(kw_only=True)
class Job:
    """One process's share of a stage: its device, its sizes, and the ways to record what it finds."""

    stage: str
    part: int
    num_parts: int
    out: Path
    scratch: Path  # shared by all the stages, and removed at the end
    log_path: Path  # where its output goes, and that of the processes that it starts
    dtype_name: str
    is_rehearsal: bool
    started_s: float = field(default_factory=time.monotonic)

    @property
    def sizes(self) -> Sizes:
        return TOY if self.is_rehearsal else REAL

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.is_rehearsal else torch.device("cuda", 0)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @cached_property
    def bandwidth(self) -> float:
        """The device's measured bandwidth, in bytes a second. Only `measure` may ask."""
        if self.is_rehearsal:
            data = torch.ones(1 << 20)
            bandwidth = data.nbytes / timing.time_calls(self.device, [data.sum])
        else:
            bandwidth = memory_bandwidth(self.device)
        self.record("machine", bandwidth_bytes_per_s=bandwidth)
        return bandwidth

    @cached_property
    def flops_per_s(self) -> float:
        """The measured rate of torch's 16-bit matmul. Only `measure` may ask."""
        side = 256 if self.is_rehearsal else 8192
        square = torch.randn(side, side, dtype=self.dtype, device=self.device)
        if self.is_rehearsal:
            square = square.float()  # which every CPU multiplies quickly
        flops_per_s = 2 * side**3 / timing.time_calls(self.device, [partial(torch.mm, square, square)])
        self.record("detail", flops_per_s=flops_per_s)
        return flops_per_s

    def backend(self, dtype: torch.dtype | None = None) -> Backend[Any]:
        """The GPU's back end, by default in the type that --dtype names."""
        return TritonBackend(self.device, dtype=dtype or self.dtype)

    def model_backend(self, dtype: torch.dtype | None = None) -> Backend[Any]:
        """The back end for a whole model. A rehearsal takes the CPU's, since the interpreter needs seconds a step."""
        if self.is_rehearsal:
            return CpuBackend(num_threads=1, kv_dtype=dtype or self.dtype, int8_activations=False)
        return self.backend(dtype)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """The items that fall to this part."""
        return items[self.part :: self.num_parts]

    def num_copies(self, nbytes: int) -> int:
        """How many operands of that size to cycle through, so that none is found in the cache."""
        return 1 if self.is_rehearsal else timing.num_copies(self.device, nbytes)

    def synchronize(self) -> None:
        """Wait for the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        """Give the driver back what nothing refers to."""
        gc.collect()
        torch.cuda.empty_cache()

    def log(self, text: str) -> None:
        """Add a line to the log. The last one says where a process was when it ran out of time."""
        print(f"[{time.monotonic() - self.started_s:6.1f} s] {text}", flush=True)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A piece of work whose exception is a failed check, after which the stage goes on."""
        self.log(name)
        try:
            yield
        except Exception as exception:  # compilers and drivers raise many kinds
            traceback.print_exc()
            frames = traceback.extract_tb(exception.__traceback__)
            place = [frame for frame in frames if "site-packages" not in frame.filename][-1]
            self.check(name, f"{summarize(exception)} ({Path(place.filename).name}:{place.lineno})")

    def check(self, name: str, failure: str | None, **figures: Any) -> None:
        """Record a check. A failure of None is a pass."""
        self.record("check", name=name, failure=failure, **figures)

    def check_close(self, name: str, actual: Tensor, expected: Tensor, limit: float) -> None:
        """Check that two results agree, by the measure of `nybble doctor`."""
        error = scaled_error(actual, expected.float())
        failure = None if error <= limit else f"the error is {error:.1e}, and the limit {limit:.1e}"
        self.check(name, failure, error=error if failure is None else str(error), tolerance=limit)  # JSON has no NaN

    def figure(self, table: str, row: str, column: str, text: str, **figures: Any) -> None:
        """Record a cell of the report's table with that title, and the figures behind it."""
        self.record("figure", table=table, row=row, column=column, text=text, **figures)

    def note(self, text: str, **figures: Any) -> None:
        """Record a sentence for the report."""
        self.record("note", text=text, **figures)

    def record(self, kind: str, **fields: Any) -> None:
        """Add a line to the results."""
        append_record(self.out, self.stage, kind, **fields)


def main(function: str, arguments: str) -> None:
    """Import a stage, wait for a line from the runner, and call one of the stage's functions."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # the log then shows where it hung
    fields = json.loads(arguments)
    call = getattr(import_module(f"gpu_stages.{fields['stage']}"), function)
    if not sys.stdin.readline():
        return
    job = Job(**fields | {name: Path(fields[name]) for name in ("out", "scratch", "log_path")})
    if not job.is_rehearsal and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Check the driver, or pass --rehearse.")
    device = None if job.is_rehearsal else torch.cuda.get_device_name(job.device)
    job.record(
        "machine", device=device, software=f"torch {torch.__version__}, Triton {triton.__version__}, {job.dtype_name}"
    )
    call(job)


if __name__ == "__main__":
    main(*sys.argv[1:])
