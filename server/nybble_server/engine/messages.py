"""What the engine and its clients exchange, and how it is framed between processes."""

import struct
from typing import Generic, Literal, TypeVar

import msgspec

from nybble_server.engine.params import SamplingParams
from nybble_server.engine.plan import Limits, Memory, Score

T = TypeVar("T")

FinishReason = Literal["stop", "length", "error"]


class Request(msgspec.Struct, tag=True, kw_only=True):
    """Its prompt is not empty, and with max_tokens it fits the context."""

    id: int
    prompt: list[int]
    params: SamplingParams


class Abort(msgspec.Struct, tag=True):
    id: int


class Output(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A request's next token. Only a request for no tokens, or one that failed, gets an Output without one."""

    id: int
    token_id: int | None = None
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # in the first Output; from the second token on
    queued_s: float | None = None  # in the first Output
    finish_reason: FinishReason | None = None


class Load(msgspec.Struct, frozen=True, array_like=True):
    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_preemptions: int


class Located(msgspec.Struct, tag=True):
    """The model's files are on disk, and loading has begun."""

    folder: str


class Ready(msgspec.Struct, tag=True, kw_only=True):
    limits: Limits
    vocab_size: int
    labels: dict[str, str]  # the back end and its numeric mode


class Update(msgspec.Struct, tag=True, kw_only=True):
    """Sent after every step and once a second when idle, so that silence means a stuck engine."""

    outputs: list[Output]
    load: Load
    memory: list[Memory] | None


class Failed(msgspec.Struct, tag=True):
    cause: str
    remedy: str


ToEngine = Request | Abort
FromEngine = Located | Ready | Update | Failed

_LENGTH = struct.Struct("<I")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Unframer(Generic[T]):
    """Turns bytes, however they were split, back into messages."""

    def __init__(self, kinds: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
