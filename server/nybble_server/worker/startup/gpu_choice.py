"""Decides which of this machine's GPUs the ranks run on."""

import logging
from collections.abc import Sequence

from nybble_model.backends import count_gpus
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_server.config import EngineConfig, Torchrun
from nybble_server.engine.plan import Numerics
from nybble_server.worker.startup.gpu_survey import FAST_LINK_BYTES_PER_S, survey_gpus
from nybble_server.worker.startup.placement import choose_gpus

log = logging.getLogger(__name__)

# Enough to choose GPUs by: both 16-bit types take the same room.
_ANY_GPU = Numerics(backend="", hardware="", on_gpu=True, activations="", activation_bytes=2, kv_dtype="", kv_bytes=2)


def choose_devices(checkpoint: Checkpoint, config: EngineConfig) -> tuple[Sequence[int | None], int]:
    """The GPU of each rank that we start (None for the CPU), and the tensor size. torchrun starts its own."""
    if config.torchrun is not None:
        return [], _torchrun_tensor_size(config, config.torchrun)

    tensor_size = config.tensor_parallel_size or 1
    num_ranks = tensor_size * (config.pipeline_parallel_size or 1)
    num_gpus = count_gpus(config.compute)
    if num_gpus == 0:
        return [None] * num_ranks, tensor_size
    if num_gpus > 1 and config.tensor_parallel_size is None and config.pipeline_parallel_size is None:
        return _choose_by_survey(checkpoint, config, num_gpus)
    check_gpus(num_ranks, num_gpus)
    return range(num_ranks), tensor_size


def _torchrun_tensor_size(config: EngineConfig, job: Torchrun) -> int:
    """Without parallel sizes, each node is a pipeline stage."""
    if config.tensor_parallel_size is not None:
        tensor_size = config.tensor_parallel_size
    elif config.pipeline_parallel_size is not None:
        tensor_size = max(1, job.world_size // config.pipeline_parallel_size)
    else:
        tensor_size = job.local_world_size
    num_stages = config.pipeline_parallel_size or job.world_size // tensor_size
    if tensor_size * num_stages != job.world_size:
        raise NybbleError(
            f"torchrun started {job.world_size} ranks, which the parallel sizes do not multiply to.",
            "Make --tensor-parallel-size times --pipeline-parallel-size equal that.",
        )
    return tensor_size


def _choose_by_survey(checkpoint: Checkpoint, config: EngineConfig, num_gpus: int) -> tuple[Sequence[int], int]:
    survey = survey_gpus(config.gpu_memory_utilization)
    fast_link = survey.link_bytes_per_s >= FAST_LINK_BYTES_PER_S
    gpus, tensor_size = choose_gpus(checkpoint, config, _ANY_GPU, survey.usable_bytes, fast_link=fast_link)
    log.info(
        "Chose GPUs %s of %d, the fewest that hold the model and a full batch: "
        "tensor size %d by pipeline size %d. Their link is %s (%.0f GB/s).",
        gpus,
        num_gpus,
        tensor_size,
        len(gpus) // tensor_size,
        "fast" if fast_link else "slow",
        survey.link_bytes_per_s / 1e9,
    )
    return gpus, tensor_size


def check_gpus(num_ranks: int, num_gpus: int) -> None:
    """Refuse more ranks than this machine has GPUs."""
    if num_ranks > num_gpus:
        raise NybbleError(
            f"{num_ranks} ranks on this machine need a GPU each, but it has {num_gpus}.",
            f"Run at most {num_gpus} here, and use torchrun to add machines.",
        )
