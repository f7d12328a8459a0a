"""`Workers` for several ranks, each in a process of its own. If one fails, all of them are ended."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from nybble_model.adapters.files import AdapterFiles
from nybble_model.errors import NybbleError
from nybble_server.engine.messages import Failed
from nybble_server.engine.plan import Limits, Memory, Placement, Plan, Result
from nybble_server.process_watch import ProcessWatch
from nybble_server.sockets import EVERY_ADDRESS, create_listener
from nybble_server.worker.distributed.link import (
    TOKEN_BYTES,
    AddAdapter,
    Address,
    Allocate,
    Connected,
    Done,
    DropAdapter,
    FromRank,
    Heartbeat,
    Hello,
    Link,
    Loaded,
    RecordChecks,
    Starting,
    Step,
    Stop,
)
from nybble_server.worker.distributed.liveness import Liveness
from nybble_server.worker.distributed.process_group import CONNECT_TIMEOUT_S, connection_error
from nybble_server.worker.distributed.rank_process import RankSetup

_WATCH_INTERVAL_S = 0.5
_GATHER_LOSSES_S = 0.1
_RESTART = "See the log of its machine, check that machine's memory, and start the server again."


class RankCoordinator:
    """The engine's side of its ranks: it starts them, sends them plans and watches that they live.

    `spawn` the local ranks, `greet` all of them, `load`, `allocate`, then `submit`. Always `close`.
    """

    limits: Limits

    def __init__(self, world_size: int, host: str | None) -> None:
        """`host` is the name by which torchrun's ranks reach this machine, or None if we spawn all of them."""
        self._world_size = world_size
        self._has_remote_ranks = host is not None
        if host is None or host == "localhost":
            host = "127.0.0.1"
        self._listener = create_listener(host if host in ("127.0.0.1", "::1") else EVERY_ADDRESS, 0)
        port = self._listener.getsockname()[1]
        self.address = Address(host, port, secrets.token_bytes(TOKEN_BYTES))
        # It lasts as long as the ranks do, since torch may go back to it for a communicator that it makes later.
        self._meeting_place = tempfile.TemporaryDirectory(prefix="nybble-")
        self.rendezvous = f"file://{self._meeting_place.name}/store"  # for ranks that are all on this machine

        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changed = threading.Condition()  # guards everything below
        self._links: list[Link[FromRank]] = []
        self._hellos: dict[int, Hello] = {}
        self._loaded: dict[int, Loaded] = {}
        self._memory: dict[int, Memory] = {}
        self._connected: set[int] = set()
        self._connecting_s: float | None = None  # for how long the ranks have been connecting to each other
        self._liveness = Liveness(world_size)
        self._watches: dict[int, ProcessWatch] = {}  # of the local ranks
        self._pending: deque[Future[list[Result]]] = deque()
        self._lost: list[str] = []  # the ranks whose links have closed
        self._failure: NybbleError | None = None
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def spawn(self, setup: RankSetup) -> None:
        """Start a rank's process on this machine."""
        env = dict(os.environ)
        if setup.rendezvous.startswith("file:") and sys.platform == "linux":  # one machine needs no outside interface
            env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | env
        # -P keeps the working folder, which may be a downloaded model's, off the import path.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "nybble_server.worker.distributed.rank_process"],
            stdin=subprocess.PIPE,
            env=env,
        )
        assert child.stdin is not None
        with child.stdin, self._changed:
            self._children[setup.rank] = child
            self._watches[setup.rank] = ProcessWatch(child.pid)
            child.stdin.write(msgspec.json.encode(setup))

    def greet(self) -> list[Hello]:
        """Wait until every rank has connected, and return their first messages in the order of rank."""
        self._wait_for(lambda: len(self._hellos) == self._world_size)
        self._stop_listening()
        return [self._hellos[rank] for rank in range(self._world_size)]

    def load(self, placement: Placement) -> list[Loaded]:
        """Have every rank load its shard, and return what each has measured."""
        with self._changed:
            self._connecting_s = 0
        self._broadcast(placement)
        self._wait_for(lambda: len(self._loaded) == self._world_size)
        return [self._loaded[rank] for rank in range(self._world_size)]

    def allocate(self, limits: Limits) -> None:
        """Have every rank make its KV cache, and wait until all are ready."""
        self.limits = limits
        self._broadcast(Allocate(limits))
        self._wait_for(lambda: len(self._memory) == self._world_size)

    def submit(self, plan: Plan) -> Future[list[Result]]:
        """Send a plan to every rank. The future gives its results, or raises if a rank fails."""
        return self._send(Step(plan))

    def draft(self, plan: Plan) -> list[Result]:
        """Have the rank that samples run a pass of its drafter, and wait for it."""
        return self._send(Step(plan, is_drafters=True)).result()

    def memory(self) -> list[Memory]:
        """Each rank's memory use, as of its last heartbeat."""
        with self._changed:
            self._raise_if_failed()
            return [self._memory[rank] for rank in range(self._world_size)]

    def record_checks(self) -> None:
        """Tell every rank that the start-up checks have passed."""
        self._broadcast(RecordChecks())

    def add_adapter(self, files: AdapterFiles) -> None:
        """Send a LoRA adapter to every rank."""
        self._broadcast(AddAdapter(files))

    def drop_adapter(self, key: str) -> None:
        """Have every rank free a LoRA adapter."""
        self._broadcast(DropAdapter(key))

    def close(self) -> None:
        """End every rank, and fail the plans that are still pending."""
        with self._changed:
            was_serving = self._failure is None and len(self._memory) == self._world_size
            if self._failure is None:
                self._failure = NybbleError("The model has been closed.", "Load it again.")
        if was_serving:
            self._broadcast(Stop())
        self._end_all()
        self._meeting_place.cleanup()

    def _send(self, step: Step) -> Future[list[Result]]:
        future: Future[list[Result]] = Future()
        with self._changed:
            self._raise_if_failed()
            self._pending.append(future)
        self._broadcast(step)
        return future

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
            self._raise_if_failed()

    def _broadcast(self, message: msgspec.Struct) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):  # the link's reader reports it
                link.send(message)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._read, args=(connection,), daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        """Handle one connection's messages until it closes. One that does not begin with the token is dropped."""
        name = None  # until it has proved to be a rank
        with connection:
            with contextlib.suppress(OSError):
                token = connection.recv(TOKEN_BYTES, socket.MSG_WAITALL)
                if not secrets.compare_digest(token, self.address.token):
                    return
                name = "A rank"
                link: Link[FromRank] = Link(connection, FromRank)
                with self._changed:
                    self._links.append(link)
                for message in link:
                    if isinstance(message, Starting | Hello):
                        name = f"Rank {message.rank}"
                    self._receive(message)
            if name:
                self._report_lost(name)

    def _report_lost(self, name: str) -> None:
        """Fail, naming every rank that has gone: a peer that fell with the culprit may be noticed before it."""
        with self._changed:
            self._lost.append(name)
        time.sleep(_GATHER_LOSSES_S)
        with self._changed:
            causes = [f"{lost} died or lost its connection." for lost in self._lost]
        self._fail(NybbleError(" ".join(causes), _RESTART))

    def _receive(self, message: FromRank) -> None:
        if isinstance(message, Failed):
            self._fail(NybbleError(message.cause, message.remedy))
        with self._changed:
            match message:
                case Starting(rank, work_s):
                    self._liveness.hear_starting(rank, work_s)
                case Hello():
                    self._hellos[message.rank] = message
                    if self._has_remote_ranks:  # they know our address by now
                        self._liveness.expect_all()
                case Connected(rank):
                    self._connected.add(rank)
                case Loaded():
                    self._loaded[message.rank] = message
                case Heartbeat(memory):
                    self._memory[memory.rank] = memory
                    self._liveness.hear_ready(memory.rank)
                case Done(results) if self._pending:
                    self._pending.popleft().set_result(results)
            self._changed.notify_all()

    def _watch(self) -> None:
        """Fail as soon as a rank has exited or hangs. Time in which we were suspended ourselves does not count."""
        while self._failure is None:
            time.sleep(_WATCH_INTERVAL_S)
            with self._changed:
                failure = self._find_failure()
            if failure:
                self._fail(failure)

    def _find_failure(self) -> NybbleError | None:
        faults = []
        for rank, child in self._children.items():
            if child.poll() is not None:
                faults.append(f"Rank {rank} died (status {child.returncode}).")
            elif rank not in self._memory:
                reason = self._watches[rank].find_hang(_WATCH_INTERVAL_S)
                if reason:
                    faults.append(f"Rank {rank} hangs: {reason}.")
        if self._connecting_s is None or len(self._connected) == self._world_size:
            faults = faults or self._liveness.find_hangs(_WATCH_INTERVAL_S)
        else:  # a rank that is stuck inside NCCL may be silent too, and then NCCL is the better explanation
            self._connecting_s += _WATCH_INTERVAL_S
            if self._connecting_s > CONNECT_TIMEOUT_S and not faults:
                late = sorted(set(range(self._world_size)) - self._connected)
                cause = f"ranks {late} did not finish their first exchange within {CONNECT_TIMEOUT_S} seconds"
                return connection_error(cause, on_gpu=self._hellos[0].numerics.on_gpu)
        return NybbleError(" ".join(faults), _RESTART) if faults else None

    def _fail(self, failure: NybbleError) -> None:
        with self._changed:
            if self._failure:
                return
            self._failure = failure
        self._end_all()

    def _end_all(self) -> None:
        assert self._failure is not None
        self._stop_listening()
        with self._changed:
            for child in self._children.values():
                child.kill()
            for link in self._links:  # ranks on other machines exit when they see this
                with contextlib.suppress(OSError):
                    link.connection.shutdown(socket.SHUT_RDWR)
            while self._pending:
                self._pending.popleft().set_exception(self._failure)
            self._changed.notify_all()
        for child in self._children.values():
            child.wait()

    def _stop_listening(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept
        self._listener.close()
