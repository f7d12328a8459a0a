"""`Workers` for several ranks, each in a process of its own. If one fails, all of them are ended."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from nybble_model.errors import NybbleError
from nybble_server.engine.messages import Failed
from nybble_server.engine.plan import Limits, Memory, Placement, Plan, Result
from nybble_server.worker.distributed.link import (
    TOKEN_BYTES,
    Address,
    Done,
    FromRank,
    Heartbeat,
    Hello,
    Link,
    Step,
    Stop,
)
from nybble_server.worker.distributed.rank_process import RankSetup

SILENCE_S = 10  # twenty missed heartbeats
_RESTART = "See the log of its machine, check that machine's memory, and start the server again."


class RankCoordinator:
    """Use: `spawn` the local ranks, `greet` all of them, `load`, then `submit`. Always `close`."""

    limits: Limits

    def __init__(self, world_size: int, host: str) -> None:
        """`host` is the name by which the ranks reach this machine."""
        self._world_size = world_size
        is_local = host in ("localhost", "127.0.0.1")
        dual = not is_local and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual else socket.AF_INET
        self._listener = socket.create_server(("127.0.0.1" if is_local else "", 0), family=family, dualstack_ipv6=dual)
        self.address = Address(
            "127.0.0.1" if is_local else host, self._listener.getsockname()[1], secrets.token_bytes(TOKEN_BYTES)
        )

        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changed = threading.Condition()  # guards everything below
        self._links: list[Link[FromRank]] = []
        self._hellos: dict[int, Hello] = {}
        self._memory: dict[int, Memory] = {}
        self._heard_s: dict[int, float] = {}
        self._pending: deque[Future[list[Result]]] = deque()
        self._failure: NybbleError | None = None
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def spawn(self, setup: RankSetup) -> None:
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
            child.stdin.write(msgspec.json.encode(setup))

    def greet(self) -> list[Hello]:
        self._wait_for(lambda: len(self._hellos) == self._world_size)
        self._stop_listening()
        return [self._hellos[rank] for rank in range(self._world_size)]

    def load(self, placement: Placement) -> None:
        self.limits = placement.limits
        self._broadcast(placement)
        self._wait_for(lambda: len(self._memory) == self._world_size)

    def submit(self, plan: Plan) -> Future[list[Result]]:
        future: Future[list[Result]] = Future()
        with self._changed:
            self._check()
            self._pending.append(future)
        self._broadcast(Step(plan))
        return future

    def memory(self) -> list[Memory]:
        with self._changed:
            self._check()
            return [self._memory[rank] for rank in range(self._world_size)]

    def close(self) -> None:
        with self._changed:
            was_serving = self._failure is None and len(self._memory) == self._world_size
            self._failure = self._failure or NybbleError("The model has been closed.", "Load it again.")
        if was_serving:
            self._broadcast(Stop())
        self._end_all()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
            self._check()

    def _broadcast(self, message: msgspec.Struct) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):  # the link's reader reports it
                link.send(message)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._read, args=(self._listener.accept()[0],), daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        name = None
        with connection:
            with contextlib.suppress(OSError):
                if not secrets.compare_digest(connection.recv(TOKEN_BYTES, socket.MSG_WAITALL), self.address.token):
                    return
                name = "A rank"
                link: Link[FromRank] = Link(connection, FromRank)
                with self._changed:
                    self._links.append(link)
                for message in link:
                    name = f"Rank {message.rank}" if isinstance(message, Hello) else name
                    self._receive(message)
            if name:
                self._fail(NybbleError(f"{name} died or lost its connection.", _RESTART))

    def _receive(self, message: FromRank) -> None:
        if isinstance(message, Failed):
            self._fail(NybbleError(message.cause, message.remedy))
        with self._changed:
            match message:
                case Hello():
                    self._hellos[message.rank] = message
                case Heartbeat(memory):
                    self._memory[memory.rank], self._heard_s[memory.rank] = memory, time.monotonic()
                case Done(results) if self._pending:
                    self._pending.popleft().set_result(results)
            self._changed.notify_all()

    def _watch(self) -> None:
        while self._failure is None:
            before_s = time.monotonic()
            time.sleep(0.5)
            with self._changed:
                if time.monotonic() - before_s > SILENCE_S / 2:  # it is we who were suspended
                    self._heard_s = dict.fromkeys(self._heard_s, time.monotonic())
                faults = [
                    f"Rank {r} died (status {c.returncode})." for r, c in self._children.items() if c.poll() is not None
                ]
                silent = (rank for rank, heard_s in self._heard_s.items() if time.monotonic() - heard_s > SILENCE_S)
                faults += [f"Rank {rank} hangs: it has been silent for {SILENCE_S} seconds." for rank in silent]
            if faults:
                self._fail(NybbleError(faults[0], _RESTART))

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
