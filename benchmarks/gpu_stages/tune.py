"""Stage: tile tuning, as `nybble doctor --tune` does it. The table goes to the output folder, and not to the cache."""

import os
import shutil
from collections.abc import Iterable
from typing import Any

import torch

from gpu_stages.job import Job
from gpu_stages.runner import TILES
from nybble_kernels.backend import Backend, Loaded
from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.doctor.shapes import PLAIN, four_bit_weights
from nybble_kernels.doctor.tuning import tune
from nybble_kernels.weights import Weight


def prepare(job: Job) -> None:
    """Compile the candidates for this part's formats, by tuning with a timer that only launches each once."""

    def launch(ops: Backend[Any], layer: Loaded, num_tokens: int) -> float:
        ops.linear(torch.zeros(num_tokens, layer.shape[1], dtype=ops.dtype, device=ops.device), layer)
        return 1.0

    ops = _backend(job, f"untimed-{job.part}")
    formats = list(dict.fromkeys(weight.format for weight in _weights(job)))
    own = job.share(formats)
    tune(ops, (weight for weight in _weights(job) if weight.format in own), job.log, launch)


def measure(job: Job) -> None:
    """Tune one weight at a time, so that a deadline keeps the tiles found so far."""

    def report(line: str) -> None:
        job.log(line)
        job.record("detail", text=line)

    ops = _backend(job, "tuned")
    job.note(f"The tiles are in {TILES}.")
    for weight in _weights(job):
        name = f"{weight.format.bits} bits, {weight.shape[0]} x {weight.shape[1]}"
        with job.attempt(name):
            shutil.copyfile(tune(ops, [weight], report), job.out / TILES)
            job.check(name, None)


def _backend(job: Job, folder: str) -> Backend[Any]:
    """A back end whose tuning is saved in that folder of the scratch space."""
    ops = job.backend()  # this settles where Triton's binaries are kept
    os.environ["NYBBLE_CACHE_DIR"] = str(job.scratch / folder)
    return ops


def _weights(job: Job) -> Iterable[Weight]:
    return [random_weight(PLAIN, (64, 128), job.device)] if job.is_rehearsal else four_bit_weights(job.device)
