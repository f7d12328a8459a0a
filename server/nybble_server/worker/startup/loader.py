"""Loads a model onto its devices and checks it, giving an engine that is ready to serve."""

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec

from nybble_model.backends import count_gpus, make_backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.sharding import check_split
from nybble_model.storage.hub import resolve_tokenizer
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.config import EngineConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.grammar_matcher import GrammarCompiler
from nybble_server.engine.messages import Ready
from nybble_server.engine.plan import Numerics, Workers
from nybble_server.engine.probe import COARSE_TOLERANCE, FINE_TOLERANCE, replay_probe
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.distributed.coordinator import RankCoordinator
from nybble_server.worker.distributed.link import Address, Hello
from nybble_server.worker.distributed.rank_process import RankSetup, run_rank
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.model_runner import LocalWorker, ModelRunner, describe
from nybble_server.worker.startup.gpu_choice import check_gpus, choose_devices
from nybble_server.worker.startup.placement import choose_policy, place

log = logging.getLogger(__name__)


def start_engine(folder: Path, config: EngineConfig) -> tuple[Engine, Ready]:
    """The caller closes `engine.workers`."""
    checkpoint = Checkpoint(folder)
    gpus, tensor_size = choose_devices(checkpoint, config)
    with contextlib.ExitStack() as on_failure:
        workers: Workers
        if config.torchrun or len(gpus) > 1:
            world_size = config.torchrun.world_size if config.torchrun else len(gpus)
            check_split(checkpoint.spec, tensor_size, world_size // tensor_size)
            workers = RankCoordinator(world_size, config.torchrun.master_addr if config.torchrun else "localhost")
            on_failure.callback(workers.close)
            numerics = _start_ranks(workers, checkpoint, config, gpus, tensor_size)
        else:
            workers, numerics = _start_local(checkpoint, config, gpus[0])
        scheduler = Scheduler(workers.limits, choose_policy(config, workers.limits, numerics), PromptLookup())
        grammars = GrammarCompiler(partial(_load_tokenizer, folder, config.tokenizer), checkpoint.spec.vocab_size)
        engine = Engine(workers, scheduler, grammars)
        if checkpoint.manifest and config.verify:
            is_coarse = numerics.activations == "int8" or numerics.kv_dtype in ("bfloat16", "int8")
            tolerance = COARSE_TOLERANCE if is_coarse else FINE_TOLERANCE
            difference = replay_probe(engine, checkpoint.manifest.probe, tolerance)
            log.info("Checksums match, and the probe is within %.3f (limit %s).", difference, tolerance)
        on_failure.pop_all()

    limits = workers.limits
    own_length = limits.max_model_len == checkpoint.spec.max_position_embeddings
    log.info(
        "Weights take %s. The context is %d tokens (%s), and the KV cache has room for %d.",
        " + ".join(format_bytes(memory.weights_bytes) for memory in workers.memory()),
        limits.max_model_len,
        "as asked" if config.max_model_len else "the model's own" if own_length else "the longest that fits",
        limits.num_blocks * limits.block_size,
    )
    labels = {name: getattr(numerics, name) for name in ("backend", "hardware", "activations")}
    return engine, Ready(
        limits=limits,
        vocab_size=checkpoint.spec.vocab_size,
        prefix_caching=config.enable_prefix_caching,
        labels=labels | {"format": checkpoint.format, "kv_cache_dtype": numerics.kv_dtype},
    )


def join_torchrun(folder: Path, config: EngineConfig) -> None:
    """What every process of a torchrun job but the first does. It does not return."""
    run_rank(_torchrun_setup(folder, config, None))


def _load_tokenizer(folder: Path, other: str | None) -> Tokenizer:
    return Tokenizer(resolve_tokenizer(other) if other else folder)


def _start_local(checkpoint: Checkpoint, config: EngineConfig, gpu: int | None) -> tuple[Workers, Numerics]:
    ops = make_backend(config.compute, checkpoint, gpu)
    numerics = describe(ops, checkpoint)
    placement = place(
        checkpoint, config, numerics, 1, [MemoryMeter(ops.device).usable_bytes(config.gpu_memory_utilization)]
    )
    if config.verify:
        checkpoint.verify_checksums()
    return LocalWorker(ModelRunner(ops, checkpoint, placement)), numerics


def _start_ranks(
    ranks: RankCoordinator, checkpoint: Checkpoint, config: EngineConfig, gpus: Sequence[int | None], tensor_size: int
) -> Numerics:
    with tempfile.TemporaryDirectory(prefix="nybble-") as meeting_place:
        if config.torchrun:
            ranks.spawn(_torchrun_setup(checkpoint.folder, config, ranks.address))
        for rank, gpu in enumerate(gpus):
            seat = {"rank": rank, "world_size": len(gpus), "local_rank": rank, "local_world_size": len(gpus)}
            ranks.spawn(_setup(checkpoint.folder, config, seat, gpu, f"file://{meeting_place}/store", ranks.address))
        hellos = ranks.greet()
        _check_alike(hellos)
        placement = place(checkpoint, config, hellos[0].numerics, tensor_size, [hello.usable_bytes for hello in hellos])
        counts = [last - first for first, last in pairwise(placement.boundaries)]
        log.info("Tensor size %d, pipeline size %d. Layers by stage: %s.", tensor_size, len(counts), counts)
        ranks.load(placement)
    return hellos[0].numerics


def _check_alike(hellos: list[Hello]) -> None:
    first = hellos[0]
    for hello in hellos:
        numerics = msgspec.structs.replace(hello.numerics, hardware=first.numerics.hardware)
        if hello.fingerprint != first.fingerprint or numerics != first.numerics:
            what = "back end or precision" if hello.fingerprint == first.fingerprint else "model"
            raise NybbleError(
                f"Rank {hello.rank} has another {what} than rank 0.", "Run the same command on every node."
            )


def _torchrun_setup(folder: Path, config: EngineConfig, engine: Address | None) -> RankSetup:
    job = config.torchrun
    assert job is not None
    if num_gpus := count_gpus(config.compute):
        check_gpus(job.local_world_size, num_gpus)
    seat = {name: getattr(job, name) for name in ("rank", "world_size", "local_rank", "local_world_size")}
    return _setup(folder, config, seat, job.local_rank if num_gpus else None, "env://", engine)


def _setup(
    folder: Path, config: EngineConfig, seat: dict[str, int], gpu: int | None, rendezvous: str, engine: Address | None
) -> RankSetup:
    return RankSetup(
        folder=str(folder),
        compute=config.compute,
        memory_share=config.gpu_memory_utilization,
        verify=config.verify,
        log_format=config.log_format,
        **seat,
        gpu=gpu,
        rendezvous=rendezvous,
        engine=engine,
    )
