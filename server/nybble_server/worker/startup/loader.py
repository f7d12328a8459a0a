"""Loads a model onto its devices and checks it, giving an engine that is ready to serve."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from nybble_model.backends import count_gpus, make_backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.out_of_memory import explaining
from nybble_model.planning.sharding import check_split
from nybble_model.progress import reporting_to, stage
from nybble_model.progress.displays import LineDisplay
from nybble_model.source import open_source
from nybble_server.config import EngineConfig, LocatedModel
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.messages import Ready
from nybble_server.engine.plan import Limits, Numerics, Placement, Workers
from nybble_server.engine.probe import replay_probe
from nybble_server.engine.scheduler import Scheduler
from nybble_server.worker.distributed.coordinator import RankCoordinator
from nybble_server.worker.distributed.link import Address, Hello, Loaded
from nybble_server.worker.distributed.rank_process import RankSetup, run_torchrun_rank
from nybble_server.worker.draft_weights import open_drafter
from nybble_server.worker.local_worker import LocalWorker
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.model_runner import SMALLER_MODEL, ModelRunner, describe, is_changed_by_overrides
from nybble_server.worker.rank_weights import RankWeights
from nybble_server.worker.rounding_survey import choose_text
from nybble_server.worker.startup.adapters import InitialAdapters
from nybble_server.worker.startup.decode_check import check_decoding
from nybble_server.worker.startup.drafter_setup import check_draft_model, make_drafter
from nybble_server.worker.startup.embedder_choice import choose_embedder
from nybble_server.worker.startup.gpu_choice import check_gpus, choose_devices
from nybble_server.worker.startup.placement import choose_policy, fit_to_room, place, planned_room
from nybble_server.worker.startup.recurrent_check import check_recurrent_decoding
from nybble_server.worker.startup.rounding_report import accept_report
from nybble_server.worker.weight_names import model_prefix

log = logging.getLogger(__name__)


class _Seat(NamedTuple):
    """A rank's place in its job, in torchrun's terms."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def start_engine(
    folder: Path, config: EngineConfig, get_vocabulary: Callable[[], str] | None = None
) -> tuple[Engine, Ready]:
    """Load the model in `folder`, and check it. The caller closes `engine.workers`.

    `get_vocabulary` gives the JSON of the tokenizer that grammars follow, by default the model's own. It is called
    once the weights are loaded, so that another process can read the tokenizer meanwhile. A draft model needs it first.
    """
    checkpoint = Checkpoint(open_source(folder, config.hf_overrides))
    adapters = InitialAdapters(config, checkpoint)
    config = replace(adapters.config, embedder=choose_embedder(checkpoint, config))
    read_vocabulary = cache(get_vocabulary or (lambda: checkpoint.source.tokenizer().to_json()))
    drafter = open_drafter(checkpoint, config.speculative_config)
    if drafter is not None and not drafter.is_draft_head:
        check_draft_model(drafter, read_vocabulary(), verify=config.verify)
    gpus, tensor_size = choose_devices(checkpoint, config)
    with explaining("The server ran out of memory while starting", SMALLER_MODEL), contextlib.ExitStack() as on_failure:
        workers: Workers
        if config.torchrun or len(gpus) > 1:
            world_size = config.torchrun.world_size if config.torchrun else len(gpus)
            check_split(checkpoint.spec, tensor_size, world_size // tensor_size)
            workers = RankCoordinator(world_size, config.torchrun.master_addr if config.torchrun else None)
            on_failure.callback(workers.close)
            numerics = _start_ranks(workers, checkpoint, config, gpus, tensor_size)
        else:
            workers, numerics = _start_local(checkpoint, drafter, config, gpus[0])
        policy = choose_policy(config, workers.limits, numerics)
        with stage("Loading the tokenizer"):
            grammars = GrammarCompiler(read_vocabulary(), checkpoint.spec.vocab_size)
        must_check = config.verify and not numerics.is_checked
        if config.verify and numerics.is_checked:
            log.info("These weights have passed the start-up checks before, and a short pass gives the same bits.")
        if checkpoint.spec.is_recurrent and must_check:
            with stage("Checking recurrent decoding"):
                check_recurrent_decoding(workers, choose_text(checkpoint), numerics)
        if numerics.has_decode_graphs and must_check:
            # An engine of its own, so that the check leaves nothing in the prefix cache or the metrics.
            trial_engine = Engine(workers, Scheduler(workers.limits, policy, PromptLookup()), grammars)
            with stage("Checking the decode steps"):
                check_decoding(trial_engine, checkpoint.spec.vocab_size)
        own_drafter = make_drafter(workers, policy, config, checkpoint, drafter)
        engine = Engine(workers, Scheduler(workers.limits, policy, own_drafter), grammars)
        if checkpoint.manifest and must_check:
            if config.hf_overrides and is_changed_by_overrides(checkpoint):
                log.info("Checksums match. --hf-overrides changes the model, so its probe is not replayed.")
            else:
                with stage("Replaying the probe"):
                    replay_probe(engine, checkpoint.manifest.probe, numerics)
        if not numerics.is_checked:
            workers.record_checks()
        engine.adapters = adapters.load(workers)  # only now, since the probe is the base's
        on_failure.pop_all()

    _log_sizes(workers, checkpoint, config)
    labels = {
        "backend": numerics.backend,
        "hardware": numerics.hardware,
        "activations": numerics.activations,
        "format": checkpoint.format,
        "bits_per_weight": f"{8 * checkpoint.nbytes / checkpoint.num_parameters:.2f}",
        "kv_cache_dtype": numerics.kv_dtype,
    }
    ready = Ready(
        limits=workers.limits,
        vocab_size=checkpoint.spec.vocab_size,
        prefix_caching=config.enable_prefix_caching,
        embedder=config.embedder,
        adapters=[] if engine.adapters is None else engine.adapters.adapters,
        labels=labels,
    )
    return engine, ready


def join_torchrun(
    locate: Callable[[], LocatedModel], config: EngineConfig, locate_draft: Callable[[], Path] | None = None
) -> None:
    """What every process of a torchrun job but the first does. It does not return."""
    run_torchrun_rank(_torchrun_setup(None, config, None), partial(_locate_with_progress, locate), locate_draft)


def _locate_with_progress(locate: Callable[[], LocatedModel]) -> Path:
    """Only the first process of a job has an HTTP process, so the others log their own progress."""
    title = "Finding the model"
    display = LineDisplay(title)
    with display.running(), reporting_to(display, title):
        return locate().folder


def _log_sizes(workers: Workers, checkpoint: Checkpoint, config: EngineConfig) -> None:
    limits = workers.limits
    if config.max_model_len:
        reason = "as asked"
    elif limits.max_model_len == checkpoint.spec.max_position_embeddings:
        reason = "the model's own"
    else:
        reason = "the longest that fits"
    log.info(
        "Weights take %s. The context is %d tokens (%s), and the KV cache has room for %d.",
        " + ".join(format_bytes(memory.all_weights_bytes) for memory in workers.memory()),
        limits.max_model_len,
        reason,
        limits.num_blocks * limits.block_size,
    )
    for pool in limits.pools:
        if pool.window is not None:
            room = pool.num_blocks * limits.block_size
            log.info("In layers with a window, a sequence keeps its last %d tokens, in room for %d.", pool.window, room)
    if limits.states is not None:
        num_snapshots = limits.states.num_snapshots
        log.info(
            "Recurrent state has room for %d sequences at once, and %d snapshots.", limits.max_running, num_snapshots
        )


def _start_local(
    checkpoint: Checkpoint, drafter: Checkpoint | None, config: EngineConfig, gpu: int | None
) -> tuple[Workers, Numerics]:
    ops = make_backend(config.compute, checkpoint, gpu)
    numerics = describe(ops, checkpoint)
    usable_bytes = MemoryMeter(ops.device).usable_bytes(config.gpu_memory_utilization, model_prefix(checkpoint))
    placement = place(checkpoint, config, numerics, 1, [usable_bytes])
    weights = RankWeights(ops, checkpoint, placement, config.compute, verify=config.verify)
    if config.verify:
        checkpoint.verify_checksums(skip_matrices=weights.are_matrices_checked)
    runner = ModelRunner(ops, checkpoint, placement, weights, drafter=drafter, verify=config.verify)
    with stage("Warming up"):
        rounding = runner.survey_rounding(checkpoint, config.compute)
        kv_room_bytes = runner.measure_kv_room(config.gpu_memory_utilization)
    loaded = Loaded(rank=0, kv_room_bytes=kv_room_bytes, rounding=rounding)
    numerics, limits = _settle(checkpoint, config, numerics, placement, [usable_bytes], [loaded])
    with stage("Making the KV cache"):
        runner.allocate(limits)
    return LocalWorker(runner), numerics


def _start_ranks(
    ranks: RankCoordinator, checkpoint: Checkpoint, config: EngineConfig, gpus: Sequence[int | None], tensor_size: int
) -> Numerics:
    if config.torchrun:
        ranks.spawn(_torchrun_setup(checkpoint.folder, config, ranks.address))
    for rank, gpu in enumerate(gpus):
        seat = _Seat(rank=rank, world_size=len(gpus), local_rank=rank, local_world_size=len(gpus))
        ranks.spawn(_setup(checkpoint.folder, config, seat, gpu, ranks.rendezvous, ranks.address))
    with stage("Waiting for the ranks"):
        hellos = ranks.greet()
    _check_alike(hellos)
    numerics, usable_bytes = hellos[0].numerics, [hello.usable_bytes for hello in hellos]
    placement = place(checkpoint, config, numerics, tensor_size, usable_bytes)
    counts = [last - first for first, last in pairwise(placement.boundaries)]
    log.info("Tensor size %d, pipeline size %d. Layers by stage: %s.", tensor_size, len(counts), counts)
    with stage("Loading the weights on each rank"):
        loaded = ranks.load(placement)
    numerics, limits = _settle(checkpoint, config, numerics, placement, usable_bytes, loaded)
    with stage("Making the KV cache"):
        ranks.allocate(limits)
    return numerics


def _settle(
    checkpoint: Checkpoint,
    config: EngineConfig,
    numerics: Numerics,
    placement: Placement,
    usable_bytes: list[int],
    loaded: list[Loaded],
) -> tuple[Numerics, Limits]:
    """The final precision and limits, from what the ranks have measured with their weights loaded."""
    room_bytes: Sequence[int | None] = [rank.kv_room_bytes for rank in loaded]
    report = loaded[0].rounding
    if report is not None:
        numerics = accept_report(report, numerics)
        if report.widens_cache:
            room_bytes = planned_room(checkpoint, config, numerics, placement, usable_bytes)
    return numerics, fit_to_room(checkpoint, config, numerics, placement, room_bytes)


def _check_alike(hellos: list[Hello]) -> None:
    first = hellos[0]
    for hello in hellos:
        numerics = msgspec.structs.replace(hello.numerics, hardware=first.numerics.hardware)
        if hello.fingerprint != first.fingerprint or numerics != first.numerics:
            what = "back end or precision" if hello.fingerprint == first.fingerprint else "model"
            raise NybbleError(
                f"Rank {hello.rank} has another {what} than rank 0.", "Run the same command on every node."
            )


def _torchrun_setup(folder: Path | None, config: EngineConfig, engine: Address | None) -> RankSetup:
    job = config.torchrun
    assert job is not None
    num_gpus = count_gpus(config.compute)
    if num_gpus:
        check_gpus(job.local_world_size, num_gpus)
    seat = _Seat(job.rank, job.world_size, job.local_rank, job.local_world_size)
    return _setup(folder, config, seat, job.local_rank if num_gpus else None, "env://", engine)


def _setup(
    folder: Path | None, config: EngineConfig, seat: _Seat, gpu: int | None, rendezvous: str, engine: Address | None
) -> RankSetup:
    return RankSetup(
        folder=None if folder is None else str(folder),
        overrides=config.hf_overrides,
        speculation=config.speculative_config,
        compute=config.compute,
        memory_share=config.gpu_memory_utilization,
        verify=config.verify,
        log_format=config.log_format,
        log_level=config.log_level,
        rank=seat.rank,
        world_size=seat.world_size,
        local_rank=seat.local_rank,
        local_world_size=seat.local_world_size,
        gpu=gpu,
        rendezvous=rendezvous,
        engine=engine,
    )
