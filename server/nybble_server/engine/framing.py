"""Framing of the messages that processes exchange over a stream socket.

msgspec encodes a message and checks its type, but cannot tell where one ends in a stream. So each travels as one
binary value of MessagePack, which msgpack's streaming unpacker delimits. It does no I/O, and so serves blocking
sockets and the HTTP process's event loop alike.
"""

from typing import Generic, TypeVar

import msgpack
import msgspec

T = TypeVar("T")


def frame(message: msgspec.Struct) -> bytes:
    """The bytes to send for one message."""
    framed: bytes = msgpack.packb(msgspec.msgpack.encode(message))
    return framed


class FrameDecoder(Generic[T]):
    """Turns received bytes, however they were split, back into messages of the union `message_types`."""

    def __init__(self, message_types: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_types)
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)  # 0 lifts the limit of 100 MiB on a message

    def feed(self, data: bytes) -> list[T]:
        """Add bytes, and return the messages that they complete."""
        self._unpacker.feed(data)
        return [self._decoder.decode(body) for body in self._unpacker]
