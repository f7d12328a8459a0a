"""Runs the stages as processes with deadlines, so that a crash or a hang costs one of them. It imports no torch."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from harness import CHECKOUT, SOURCE_ROOTS

from gpu_stages.records import RESULTS, append_record
from gpu_stages.stages import STAGES

LOG = "log.txt"
TILES = "tiles.json"
TRACE = "trace.json"

_FULL_CORES = 16  # with fewer, a stage's `prepare` is cut into fewer parts
_PREPARE_SHARE = 0.7  # of the budget, at most, if anything is to be measured afterwards
_WIND_UP_S = 4  # of the budget, for ending the processes and writing the report
_GRACE_S = 1  # for a process that is being ended to print its stack
_CAUSE_LINES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The flags of gpu_check.py."""

    out: Path
    budget_s: int
    stages: list[str]
    dtype: str
    wheels: Path | None
    is_rehearsal: bool


class StageProcess:
    """One call of a stage's `prepare` or `measure`. Its process does its imports, and then waits for `begin`."""

    def __init__(self, settings: Settings, stage: str, function: str, part: int = 0, num_parts: int = 1) -> None:
        self._settings = settings
        self._stage, self._function, self._part, self._num_parts = stage, function, part, num_parts
        self.name = f"{stage}.{function}" + (f" {part + 1}/{num_parts}" if num_parts > 1 else "")
        self.is_finished = False
        self._process: subprocess.Popen[bytes] | None = None
        self._began_s: float | None = None
        self._deadline_s = 0.0

    def spawn(self, scratch: Path, environment: dict[str, str]) -> None:
        """Start the process, in a group of its own with whatever it starts."""
        self._log = scratch / f"{self._stage}-{self._function}-{self._part}.log"
        arguments = {
            "stage": self._stage,
            "part": self._part,
            "num_parts": self._num_parts,
            "out": str(self._settings.out),
            "scratch": str(scratch),
            "log_path": str(self._log),
            "dtype_name": self._settings.dtype,
            "is_rehearsal": self._settings.is_rehearsal,
        }
        command = [sys.executable, "-m", "gpu_stages.job", self._function, json.dumps(arguments)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0, bufsize=0
            )

    def begin(self, latest_s: float) -> None:
        """Let it run until its stage's deadline, or until the clock reads `latest_s`."""
        stage = STAGES[self._stage]
        allowed_s = stage.prepare_deadline_s if self._function == "prepare" else stage.measure_deadline_s
        self._began_s = time.monotonic()
        self._deadline_s = min(self._began_s + allowed_s, latest_s)
        with contextlib.suppress(BrokenPipeError):  # its imports failed, which `poll` reports
            self._process.stdin.write(b"\n")

    def poll(self) -> None:
        """Finish it if it has ended or is past its deadline."""
        status = self._process.poll()
        if status == 0:
            self.finish(None)
        elif status is not None:
            ending = f"status {status}" if status > 0 else signal.Signals(-status).name
            self.finish(f"ended with {ending}: {self._last_lines(_CAUSE_LINES)}")
        elif time.monotonic() > self._deadline_s:
            self.finish(f"out of time after {self._seconds():.0f} s, at: {self._last_lines(1)}")

    def finish(self, failure: str | None) -> None:
        """End whatever is left of its process group, and record the outcome and the log."""
        self.is_finished = True
        seconds = self._seconds()
        out = self._settings.out
        if self._process is not None:
            self._end_group()
            with (out / LOG).open("a") as log:
                log.write(f"===== {self.name}\n{self._log.read_text(errors='replace')}\n")
        fields = {"function": self._function, "part": self._part, "seconds": round(seconds, 1), "failure": failure}
        append_record(out, self._stage, "process", **fields)
        print(f"{self.name}: {'FAILED' if failure else 'ended'} after {seconds:.0f} s", file=sys.stderr, flush=True)

    def _end_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()

    def _seconds(self) -> float:
        return 0.0 if self._began_s is None else time.monotonic() - self._began_s

    def _last_lines(self, count: int) -> str:
        lines = [line.strip() for line in self._log.read_text(errors="replace").splitlines()]
        return " / ".join([line for line in lines if line.strip("^~")][-count:]) or "its start"


class Runner:
    """Runs every `prepare` side by side, and then each `measure` alone."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started_s = time.monotonic()
        self._end_s = self._started_s + settings.budget_s - _WIND_UP_S
        self._num_cores = len(os.sched_getaffinity(0))
        self._preparing: list[StageProcess] = []
        self._measuring: list[StageProcess] = []
        for name in settings.stages:
            stage = STAGES[name]
            if stage.prepare_deadline_s:
                num_parts = max(1, stage.num_parts * min(self._num_cores, _FULL_CORES) // _FULL_CORES)
                self._preparing += [StageProcess(settings, name, "prepare", i, num_parts) for i in range(num_parts)]
            if stage.measure_deadline_s:
                self._measuring.append(StageProcess(settings, name, "measure"))

    def run(self) -> None:
        """Fill the output folder with results and the log. It replaces those of an earlier run."""
        out = self._settings.out
        out.mkdir(parents=True, exist_ok=True)
        for name in (LOG, TILES, TRACE):
            (out / name).unlink(missing_ok=True)
        (out / RESULTS).write_text("")
        with tempfile.TemporaryDirectory(prefix="nybble-gpu-check-") as folder:
            scratch = Path(folder)
            reason = "not run: the budget was spent"
            try:
                environment = self._environment(scratch)
                self._prepare(scratch, environment)
                self._measure(scratch, environment)
            except KeyboardInterrupt:
                reason = "interrupted"
            finally:
                for process in self._preparing + self._measuring:
                    if not process.is_finished:
                        process.finish(reason)

    def _prepare(self, scratch: Path, environment: dict[str, str]) -> None:
        latest_s = self._end_s
        if self._measuring:
            latest_s = self._started_s + _PREPARE_SHARE * (self._end_s - self._started_s)
        environment = environment | {"OMP_NUM_THREADS": "1"}  # there is a process for each core
        max_running = self._num_cores + self._num_cores // 4  # some are always waiting for the card or the disk
        waiting = deque(self._preparing)
        running: list[StageProcess] = []
        while running or (waiting and time.monotonic() < latest_s):
            if waiting and len(running) < max_running and time.monotonic() < latest_s:
                running.append(waiting.popleft())
                running[-1].spawn(scratch, environment)
                running[-1].begin(latest_s)
                continue
            time.sleep(0.05)
            for process in running:
                process.poll()
            running = [process for process in running if not process.is_finished]

    def _measure(self, scratch: Path, environment: dict[str, str]) -> None:
        """Each process imports while the one before it runs. It leaves the card alone until it begins."""
        for index, process in enumerate(self._measuring):
            if time.monotonic() >= self._end_s:
                return
            if index == 0:
                process.spawn(scratch, environment)
            if index + 1 < len(self._measuring):
                self._measuring[index + 1].spawn(scratch, environment)
            process.begin(self._end_s)
            while not process.is_finished:
                time.sleep(0.05)
                process.poll()

    def _environment(self, scratch: Path) -> dict[str, str]:
        """The stages import this checkout, whether or not nybble is installed."""
        paths = [str(CHECKOUT / "benchmarks"), *SOURCE_ROOTS]
        if self._settings.wheels:
            paths.append(str(_install(self._settings.wheels, scratch / "site")))
        if os.environ.get("PYTHONPATH"):
            paths.append(os.environ["PYTHONPATH"])
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": "1" if self._settings.is_rehearsal else "0",
        }


def _install(wheels: Path, target: Path) -> Path:
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check", "--target", target]
    if subprocess.run([sys.executable, "-m", "pip", "install", *flags, *wheels.glob("*.whl")]).returncode:
        sys.exit(f"Error: pip cannot install the wheels in {wheels}. Gather them for this machine's Python.")
    return target
