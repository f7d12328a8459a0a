"""A row of the tables that cpu_kernels.py prints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from nybble_kernels.doctor.roofline import CpuGauge, Roofline

COLUMNS = f"{'Tokens':>6}{'Time, us':>11}{'GB/s':>8}{'GOP/s':>8}{'Roofline':>10}"
FLOAT_COST = 4  # of an fp32 operation in operations on bytes, of which a vector holds four times as many


@dataclass(kw_only=True)
class Row:
    """One layer's work at one count of tokens, and what each round has measured of it."""

    name: str
    num_tokens: int
    run: Callable[[], object]  # does the work on `num_copies` copies of the layer
    num_copies: int
    nbytes: int
    operations: int
    operation_cost: int = 1
    seconds: list[float] = field(default_factory=list)
    rooflines: list[Roofline] = field(default_factory=list)

    def measure(self, gauge: CpuGauge) -> None:
        """Add a round."""
        seconds, roofline = gauge.time(self.run)
        self.seconds.append(seconds / self.num_copies)
        self.rooflines.append(roofline)

    def shares(self) -> list[float]:
        """Each round's share of the roofline that was measured around it."""
        least = [
            roofline.least_seconds(self.nbytes, self.operations * self.operation_cost) for roofline in self.rooflines
        ]
        return [least_s / taken_s for least_s, taken_s in zip(least, self.seconds, strict=True)]

    def __str__(self) -> str:
        seconds = median(self.seconds)
        rates = f"{self.nbytes / seconds / 1e9:8.1f}{self.operations / seconds / 1e9:8.0f}"
        return f"{self.name:24}{self.num_tokens:6}{seconds * 1e6:11.1f}{rates}{median(self.shares()):10.0%}"
