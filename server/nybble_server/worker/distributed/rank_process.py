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
from pathlib import Path

import msgspec
import torch.distributed as dist

from nybble_model.architecture.overrides import Overrides
from nybble_model.backends import make_backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.out_of_memory import explaining
from nybble_model.source import FolderSource
from nybble_server.config import LogFormat
from nybble_server.engine.messages import Failed
from nybble_server.engine.plan import Placement
from nybble_server.logs import configure_logging
from nybble_server.worker.collectives import Collectives
from nybble_server.worker.distributed.link import (
    Address,
    Allocate,
    Done,
    Heartbeat,
    Hello,
    Link,
    Loaded,
    Step,
    Stop,
    ToRank,
)
from nybble_server.worker.memory_meter import MemoryMeter
from nybble_server.worker.model_runner import SMALLER_MODEL, ModelRunner, describe

log = logging.getLogger("nybble_server.worker.distributed.rank_process")  # __name__ is __main__ here

_HEARTBEAT_S = 0.5

Inbox = queue.SimpleQueue[Placement | Allocate | Step]  # what the engine has sent, in order


class RankSetup(msgspec.Struct, frozen=True, kw_only=True):
    """All that a rank needs to know when it starts."""

    folder: str
    overrides: Overrides | None
    compute: ComputeConfig
    memory_share: float
    verify: bool
    log_format: LogFormat
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    gpu: int | None
    rendezvous: str  # a torch.distributed URL
    engine: Address | None  # None: rank 0 will publish it


def run_rank(setup: RankSetup) -> None:
    """Run a rank until its process ends: with status 0 when the engine says stop, and 1 if anything fails anywhere."""
    inbox: Inbox = queue.SimpleQueue()
    if setup.engine is None:  # torchrun started this process
        store = _rendezvous(setup)
        link = _connect(msgspec.json.decode(store.get("engine"), type=Address), inbox)
        _ignore_stop_signals()
    else:
        _ignore_stop_signals()
        link = _connect(setup.engine, inbox)  # before the rendezvous, so that we never outlive the engine
        store = _rendezvous(setup)
    try:
        with explaining(f"Rank {setup.rank} ran out of memory while starting", SMALLER_MODEL):
            runner = _load(setup, store, link, inbox)
        gc.freeze()
        threading.Thread(target=_send_heartbeats, args=(link, runner), daemon=True).start()
        while isinstance(step := inbox.get(), Step):
            results = runner.run(step.plan)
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


def _load(setup: RankSetup, store: dist.Store, link: Link[ToRank], inbox: Inbox) -> ModelRunner:
    """Tell the engine of this rank's device, wait for the placement, and load this rank's shard."""
    checkpoint = Checkpoint(FolderSource(Path(setup.folder), setup.overrides), quiet=True)
    ops = make_backend(setup.compute, checkpoint, setup.gpu, num_local_ranks=setup.local_world_size)
    on_gpu = setup.gpu is not None
    ranks_on_device = 1 if on_gpu else setup.local_world_size
    usable_bytes = MemoryMeter(ops.device).usable_bytes(setup.memory_share / ranks_on_device)
    numerics = describe(ops, checkpoint)
    link.send(Hello(rank=setup.rank, usable_bytes=usable_bytes, numerics=numerics, fingerprint=checkpoint.fingerprint))

    placement = inbox.get()
    assert isinstance(placement, Placement)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=setup.rank,
        world_size=setup.world_size,
        device_id=ops.device if on_gpu else None,  # NCCL then connects now, and not inside a graph capture
    )
    collectives = Collectives(placement.tensor_size)
    if setup.verify:
        checkpoint.verify_checksums(setup.local_rank, setup.local_world_size)
    runner = ModelRunner(ops, checkpoint, placement, setup.rank, collectives, verify=setup.verify)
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


def _send_heartbeats(link: Link[ToRank], runner: ModelRunner) -> None:
    with contextlib.suppress(OSError):
        while True:
            link.send(Heartbeat(runner.memory()))
            time.sleep(_HEARTBEAT_S)


if __name__ == "__main__":
    own_setup = msgspec.json.decode(sys.stdin.buffer.read(), type=RankSetup)
    configure_logging(own_setup.log_format)
    try:
        run_rank(own_setup)
    except NybbleError:
        sys.exit(1)  # the engine that started us is gone, and has said why
