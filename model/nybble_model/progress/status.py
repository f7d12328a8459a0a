"""How far a job has come, as plain data that can go to another process. Times are those of `time.monotonic`."""

import math
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from nybble_model.errors import format_bytes

Unit = Literal["steps", "bytes"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStatus:
    """The progress of one stage, as of its last step."""

    name: str
    started_s: float
    done: int = 0
    total: int | None = None
    unit: Unit = "steps"
    ends_s: float | None = None  # None until a step has been timed
    least_left_s: float = 0.0  # what the steps after the running one will take, however late that is

    @property
    def is_finished(self) -> bool:
        """Whether all its steps are done."""
        return self.total is not None and self.done >= self.total

    @property
    def fraction(self) -> float | None:
        """The share that is done, if the total is known."""
        return self.done / self.total if self.total else None

    def left_s(self) -> int | None:
        """The estimated time from now to its end."""
        if self.ends_s is None:
            return None
        if self.is_finished:
            return 0
        return max(1, math.ceil(self.ends_s - time.monotonic()), math.ceil(self.least_left_s))

    def describe(self) -> str:
        """Such as "Downloading the weights: 1.20 GB of 3.42 GB, 0:00:41 left"."""
        facts = []
        if self.unit == "bytes":
            facts.append(format_bytes(self.done) + (f" of {format_bytes(self.total)}" if self.total else ""))
        elif self.total:
            facts.append(f"{self.done} of {self.total}")
        left_s = self.left_s()
        if left_s is None:
            facts.append(f"{format_duration(time.monotonic() - self.started_s)} so far")
        else:
            facts.append(f"{format_duration(left_s)} left")
        return f"{self.name}: {', '.join(facts)}"


@dataclass(frozen=True, slots=True)
class Status:
    """A job's running stages, the outermost first. There is at least one."""

    stages: tuple[StageStatus, ...]

    @staticmethod
    def starting(name: str) -> "Status":
        """Of a job that begins now."""
        return Status((StageStatus(name=name, started_s=time.monotonic()),))

    @property
    def main_stage(self) -> StageStatus:
        """The one that says most about the time left: the outermost with an estimate, or else the innermost."""
        return next((stage for stage in self.stages if stage.ends_s is not None), self.stages[-1])

    def describe(self) -> str:
        """All the stages, in one line."""
        return " > ".join(stage.describe() for stage in self.stages)


def format_duration(seconds: float) -> str:
    """As hours:minutes:seconds."""
    return str(timedelta(seconds=round(seconds)))
