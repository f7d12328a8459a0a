"""The connection between the engine and a rank in another process, which may be on another machine.

    rank    Hello            Connected  Loaded           Heartbeat ...         Done ...
    engine        Placement                    Allocate                Step ...          Stop

From the moment that it connects until its first Heartbeat, a rank also sends Starting. RecordChecks, AddAdapter
and DropAdapter come among the steps.

Tensors do not pass here; collectives.py carries those. A rank whose link closes without Stop exits at once.
"""

import socket
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from nybble_model.adapters.files import AdapterFiles
from nybble_server.engine.framing import FrameDecoder, frame
from nybble_server.engine.messages import Failed
from nybble_server.engine.plan import Limits, Memory, Numerics, Placement, Plan, Result, RoundingReport

T = TypeVar("T")

TOKEN_BYTES = 32


class Address(msgspec.Struct, frozen=True):
    """Where the engine listens for its ranks."""

    host: str
    port: int
    token: bytes  # sent first, so that nothing else that finds the port is taken for a rank


class Starting(msgspec.Struct, tag=True):
    """The sign of life of a rank that is not ready yet."""

    rank: int
    work_s: float | None  # the CPU time that it has used; None while it fetches the model


class Hello(msgspec.Struct, tag=True, kw_only=True):
    """What the engine needs from a rank to place the model."""

    rank: int
    usable_bytes: int
    numerics: Numerics
    fingerprint: str  # of its checkpoint, and of any drafter


class Connected(msgspec.Struct, tag=True):
    """A rank has exchanged its first tensors with its peers."""

    rank: int


class Loaded(msgspec.Struct, tag=True, kw_only=True):
    """A rank holds its weights."""

    rank: int
    kv_room_bytes: int | None  # as a GPU measured it
    rounding: RoundingReport | None  # as the CPUs measured it together


class Allocate(msgspec.Struct, tag=True):
    """Tells the ranks to make the KV cache that all of them have room for."""

    limits: Limits


class Heartbeat(msgspec.Struct, tag=True):
    """A rank's sign of life, with its memory use. The first says that the rank is ready."""

    memory: Memory


class Done(msgspec.Struct, tag=True):
    """The results of the oldest unanswered plan, from the one rank that samples."""

    results: list[Result]


class Step(msgspec.Struct, tag=True):
    """A plan for every rank to run."""

    plan: Plan
    is_drafters: bool = False  # then only the rank that samples runs it, on its draft model or head


class RecordChecks(msgspec.Struct, tag=True):
    """Tells the ranks that all start-up checks have passed."""


class AddAdapter(msgspec.Struct, tag=True):
    """A LoRA adapter for every rank to keep its part of. Only the engine's machine needs its files."""

    files: AdapterFiles


class DropAdapter(msgspec.Struct, tag=True):
    """Tells the ranks to free a LoRA adapter."""

    key: str


class Stop(msgspec.Struct, tag=True):
    """Tells a rank to exit with status 0."""


FromRank = Starting | Hello | Connected | Loaded | Heartbeat | Done | Failed
ToRank = Placement | Allocate | Step | RecordChecks | AddAdapter | DropAdapter | Stop


class Link(Generic[T]):
    """One end of the connection. Any thread may send; iterating yields the messages that come, until it closes."""

    def __init__(self, connection: socket.socket, message_types: object) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # a machine that vanishes closes nothing
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000)
        self.connection = connection
        self._decoder: FrameDecoder[T] = FrameDecoder(message_types)
        self._sending = threading.Lock()

    def send(self, message: msgspec.Struct) -> None:
        """Send a message whole, waiting while the socket's buffer is full."""
        with self._sending:
            self.connection.sendall(frame(message))

    def __iter__(self) -> Iterator[T]:
        while data := self.connection.recv(1 << 16):
            yield from self._decoder.feed(data)
