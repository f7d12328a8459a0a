"""The table of stages. Each is a module of this package with one or both of these functions, which take a `Job`:

- `prepare` checks results, compiles kernels and writes files. It times nothing, so the stages' `prepare` run side by
  side, each in up to `num_parts` processes. They share Triton's cache.
- `measure` then has the card to itself.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """How a stage is run. A deadline of 0 means that it has no such function."""

    prepare_deadline_s: int = 0
    num_parts: int = 1  # on a machine of 16 cores or more
    measure_deadline_s: int = 0


STAGES = {
    "kernels": Stage(prepare_deadline_s=180, num_parts=6),
    "graphs": Stage(prepare_deadline_s=180, num_parts=3),
    "matmul": Stage(prepare_deadline_s=180, num_parts=4, measure_deadline_s=90),
    "attention": Stage(prepare_deadline_s=180, measure_deadline_s=45),
    "experts": Stage(prepare_deadline_s=180, num_parts=2, measure_deadline_s=45),
    "hybrids": Stage(prepare_deadline_s=180, measure_deadline_s=45),
    "decode": Stage(prepare_deadline_s=180, num_parts=5, measure_deadline_s=150),
    "lora": Stage(prepare_deadline_s=180, measure_deadline_s=60),
    "profile": Stage(measure_deadline_s=90),
    "serve": Stage(prepare_deadline_s=120, measure_deadline_s=180),
    "quantize": Stage(prepare_deadline_s=180),
    "ranks": Stage(prepare_deadline_s=120, measure_deadline_s=240),
    "tune": Stage(prepare_deadline_s=180, num_parts=8, measure_deadline_s=600),
    "baseline": Stage(measure_deadline_s=180),
}
