"""Stage: the served model over two cards, where there are two. Its probe checks the result."""

import torch

from gpu_stages import serve
from gpu_stages.job import Job


def prepare(job: Job) -> None:
    """Write the checkpoint."""
    if _has_two_devices(job):
        serve.prepare(job)


def measure(job: Job) -> None:
    """Serve it split in each way."""
    if not _has_two_devices(job):
        job.note("Not run: this machine has one card.")
        return
    for flag in job.sizes.splits:
        name = flag.removeprefix("--").partition("-")[0]
        with job.attempt(flag), serve.started(job, f"two {name} ranks", flag) as server:
            serve.bench(job, server, f"{name}, ")


def _has_two_devices(job: Job) -> bool:
    return job.is_rehearsal or torch.cuda.device_count() > 1
