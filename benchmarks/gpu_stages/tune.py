"""Stage: tile tuning, as `nybble doctor --tune` does it. The table goes to the output folder, and not to the cache."""

import os
import shutil

from gpu_stages.job import Job
from gpu_stages.runner import TILES
from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.doctor.shapes import PLAIN, four_bit_weights
from nybble_kernels.doctor.tuning import tune


def measure(job: Job) -> None:
    """Tune one weight at a time, so that a deadline keeps the tiles found so far."""
    ops = job.backend()  # this settles where Triton's binaries are kept
    os.environ["NYBBLE_CACHE_DIR"] = str(job.scratch / "tuned")
    weights = [random_weight(PLAIN, (64, 128), job.device)] if job.is_rehearsal else four_bit_weights(job.device)

    def report(line: str) -> None:
        job.log(line)
        job.record("detail", text=line)

    job.note(f"The tiles are in {TILES}, and their times in the log.")
    for weight in weights:
        name = f"{weight.format.bits} bits, {weight.shape[0]} x {weight.shape[1]}"
        with job.attempt(name):
            shutil.copyfile(tune(ops, [weight], report), job.out / TILES)
            job.check(name, None)
