"""A rank's process: it joins the job, loads its shard and runs the engine's plans."""

import contextlib
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import msgspec
import torch.distributed as dist

from nybble_model.architecture.overrides import Overrides
from nybble_model.backends import make_backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.out_of_memory import explaining
from nybble_model.source import open_source
from nybble_server.config import LogFormat, LogLevel, SpeculativeConfig
from nybble_server.engine.messages import Failed
from nybble_server.engine.plan import Placement
from nybble_server.logs import configure_logging
from nybble_server.worker.distributed.link import (
    AddAdapter,
    Address,
    Allocate,
    Connected,
    Done,
    DropAdapter,
    Heartbeat,
    Hello,
    Link,
    Loaded,
    RecordChecks,
    Starting,
    Step,
    Stop,
    ToRank,
)
from nybble_server.worker.distributed.process_group import connect_ranks
from nybble_server.worker.draft_weights import open_drafter
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.model_runner import SMALLER_MODEL, ModelRunner, describe
from nybble_server.worker.rank_weights import RankWeights
from nybble_server.worker.weight_names import model_prefix

log = logging.getLogger("nybble_server.worker.distributed.rank_process")  # __name__ is __main__ here

_HEARTBEAT_S = 0.5
_LONGEST_DOWNLOAD = timedelta(days=1)  # of rank 0, which publishes the engine's address only afterwards

# What the engine has sent, in order.
Inbox = queue.SimpleQueue[Placement | Allocate | Step | RecordChecks | AddAdapter | DropAdapter]


class RankSetup(msgspec.Struct, frozen=True, kw_only=True):
    """All that a rank needs to know when it starts."""

    folder: str | None  # None: this rank finds the model itself
    overrides: Overrides | None
    speculation: SpeculativeConfig | None = None
    compute: ComputeConfig
    memory_share: float
    verify: bool
    log_format: LogFormat
    log_level: LogLevel = "info"
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    gpu: int | None
    rendezvous: str  # a torch.distributed URL
    engine: Address | None  # None: rank 0 will publish it


class _Heartbeats:
    """Sends a rank's signs of life from a thread of their own."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._runners: queue.SimpleQueue[ModelRunner] = queue.SimpleQueue()
        self.has_model_files = False

    def start(self, link: Link[ToRank]) -> None:
        """Begin to say that the rank is starting."""
        threading.Thread(target=self._send, args=(link,), daemon=True).start()

    def turn_ready(self, runner: ModelRunner) -> None:
        """From now on, report this runner's memory."""
        self._runners.put(runner)

    def _send(self, link: Link[ToRank]) -> None:
        runner = None
        with contextlib.suppress(OSError):
            while runner is None:
                work_s = time.process_time() - time.thread_time() if self.has_model_files else None
                link.send(Starting(self._rank, work_s))
                with contextlib.suppress(queue.Empty):
                    runner = self._runners.get(timeout=_HEARTBEAT_S)
            while True:
                link.send(Heartbeat(runner.memory()))
                time.sleep(_HEARTBEAT_S)


def run_spawned_rank(setup: RankSetup) -> None:
    """Run a rank that the engine has started. It does not return."""
    assert setup.engine is not None and setup.folder is not None
    inbox: Inbox = queue.SimpleQueue()
    heartbeats = _Heartbeats(setup.rank)
    _ignore_stop_signals()
    link = _connect(setup.engine, inbox)  # before the rendezvous, so that we never outlive the engine
    heartbeats.has_model_files = True
    heartbeats.start(link)
    _run(setup, Path(setup.folder), _rendezvous(setup), link, inbox, heartbeats)


def run_torchrun_rank(
    setup: RankSetup, locate: Callable[[], Path], locate_draft: Callable[[], Path] | None = None
) -> None:
    """Run a rank that torchrun has started. It joins the engine while it fetches the model, and does not return."""
    inbox: Inbox = queue.SimpleQueue()
    heartbeats = _Heartbeats(setup.rank)
    joined: Future[tuple[dist.Store, Link[ToRank]]] = Future()

    def join() -> None:
        try:
            store = _rendezvous(setup)
            store.wait(["engine"], _LONGEST_DOWNLOAD)
            link = _connect(msgspec.json.decode(store.get("engine"), type=Address), inbox)
            heartbeats.start(link)
            joined.set_result((store, link))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    folder = locate()
    if locate_draft is not None:
        setup = msgspec.structs.replace(
            setup, speculation=SpeculativeConfig(method="draft_model", model=str(locate_draft()))
        )
    heartbeats.has_model_files = True
    store, link = joined.result()
    _ignore_stop_signals()
    _run(setup, folder, store, link, inbox, heartbeats)


def _run(
    setup: RankSetup, folder: Path, store: dist.Store, link: Link[ToRank], inbox: Inbox, heartbeats: _Heartbeats
) -> None:
    """Load and step until the process ends: with status 0 when the engine says stop, and 1 if anything fails."""
    try:
        with explaining(f"Rank {setup.rank} ran out of memory while starting", SMALLER_MODEL):
            runner = _load(setup, folder, store, link, inbox)
        gc.freeze()
        heartbeats.turn_ready(runner)
        while isinstance(step := _next_step(inbox, runner), Step):
            results = runner.draft(step.plan) if step.is_drafters else runner.run(step.plan)
            if results is not None:
                link.send(Done(results))
    except NybbleError as error:
        with contextlib.suppress(OSError):
            link.send(Failed(error.cause, error.remedy))
        time.sleep(1)  # until the engine has read it: exiting would fail the peers' collectives first
    except Exception:
        time.sleep(1)  # if it was a peer that died, the engine names it and ends us before this is logged
        log.exception("Rank %d failed.", setup.rank)
    os._exit(1)  # an orderly exit would wait for peers that may be gone


def _next_step(inbox: Inbox, runner: ModelRunner) -> Placement | Allocate | Step:
    """Act on the messages that need no answer, and return the one after them."""
    while isinstance(message := inbox.get(), RecordChecks | AddAdapter | DropAdapter):
        if isinstance(message, RecordChecks):
            runner.record_checks()
            continue
        assert runner.adapters is not None
        if isinstance(message, AddAdapter):
            runner.adapters.add(message.files)
        else:
            runner.adapters.drop(message.key)
    return message


def _ignore_stop_signals() -> None:
    """Open requests finish first, and then the engine says stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _rendezvous(setup: RankSetup) -> dist.Store:
    """Join the job's key-value store, in which rank 0 publishes the engine's address."""
    job_store, _, _ = next(dist.rendezvous(setup.rendezvous, setup.rank, setup.world_size))
    num_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"nybble/{num_restarts}", job_store)
    if setup.rank == 0:
        store.set("engine", msgspec.json.encode(setup.engine).decode())
    return store


def _load(setup: RankSetup, folder: Path, store: dist.Store, link: Link[ToRank], inbox: Inbox) -> ModelRunner:
    """Tell the engine of this rank's device, wait for the placement, and load this rank's shard."""
    checkpoint = Checkpoint(open_source(folder, setup.overrides), quiet=True)
    ops = make_backend(setup.compute, checkpoint, setup.gpu, num_local_ranks=setup.local_world_size)
    on_gpu = setup.gpu is not None
    ranks_on_device = 1 if on_gpu else setup.local_world_size
    usable_bytes = MemoryMeter(ops.device).usable_bytes(setup.memory_share / ranks_on_device, model_prefix(checkpoint))
    numerics = describe(ops, checkpoint)
    drafter = open_drafter(checkpoint, setup.speculation)
    fingerprint = checkpoint.fingerprint + ("" if drafter is None else drafter.fingerprint)
    link.send(Hello(rank=setup.rank, usable_bytes=usable_bytes, numerics=numerics, fingerprint=fingerprint))

    placement = inbox.get()
    assert isinstance(placement, Placement)
    try:
        collectives = connect_ranks(store, setup.rank, setup.world_size, placement.tensor_size, ops.device)
    except NybbleError:
        time.sleep(1)  # if it was a peer that died, the engine names that one first
        raise
    link.send(Connected(setup.rank))
    weights = RankWeights(ops, checkpoint, placement, setup.compute, setup.rank, collectives, verify=setup.verify)
    if setup.verify:
        checkpoint.verify_checksums(
            setup.local_rank, setup.local_world_size, skip_matrices=weights.are_matrices_checked
        )
    runner = ModelRunner(
        ops, checkpoint, placement, weights, setup.rank, collectives, drafter=drafter, verify=setup.verify
    )
    rounding = runner.survey_rounding(checkpoint, setup.compute)
    link.send(Loaded(rank=setup.rank, kv_room_bytes=runner.measure_kv_room(setup.memory_share), rounding=rounding))

    allocation = inbox.get()
    assert isinstance(allocation, Allocate)
    runner.allocate(allocation.limits)
    return runner


def _connect(engine: Address, inbox: Inbox) -> Link[ToRank]:
    """Connect to the engine, and start a thread that puts its messages in `inbox`."""
    try:
        connection = socket.create_connection((engine.host, engine.port))
    except OSError as error:
        cause = f"Cannot reach the engine at {engine.host}:{engine.port} ({error})."
        raise NybbleError(cause, "Let the nodes reach each other on any TCP port, and see rank 0's log.") from None
    connection.sendall(engine.token)
    link: Link[ToRank] = Link(connection, ToRank)

    def listen() -> None:
        """In a thread of its own, so that it can end a rank that is stuck in a collective."""
        with contextlib.suppress(OSError):
            for message in link:
                if isinstance(message, Stop):
                    os._exit(0)
                inbox.put(message)
        log.error("The engine has gone, so this rank stops. Rank 0's log says why.")
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return link


if __name__ == "__main__":
    own_setup = msgspec.json.decode(sys.stdin.buffer.read(), type=RankSetup)
    configure_logging(own_setup.log_format, own_setup.log_level)
    try:
        run_spawned_rank(own_setup)
    except NybbleError:
        sys.exit(1)  # the engine that started us is gone, and has said why
