"""Writes requests to the engine, large ones in pieces, so that a small one never waits behind megabytes."""

import asyncio
from collections.abc import Hashable, Iterator

from nybble_server.engine.framing import frame
from nybble_server.engine.messages import Request, Siblings

# An item is a token of a prompt, a bias, a stop token or a character of a grammar.
_MAX_ITEMS_AT_ONCE = 1 << 13
_MAX_PIECE_ITEMS = 1 << 16
_ITEMS_PER_SEQUENCE = 128  # what it takes the engine to queue one


class Outbox:
    """Sends a piece of each large request in turn, whenever the link has room."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._unsent: dict[Hashable, Iterator[list[Request]]] = {}  # in turn
        self._has_room = True
        self._is_scheduled = False

    def send(self, key: Hashable, requests: list[Request]) -> None:
        """Send the sequences of one group. `key` names them for `discard`."""
        params = requests[0].params
        num_items = len(params.logit_bias) + len(params.grammar or "") + sum(_count_items(requests))
        if num_items <= _MAX_ITEMS_AT_ONCE:
            self._write(requests)
        else:
            self._unsent[key] = _pieces(requests)
            self._schedule()

    def discard(self, key: Hashable) -> None:
        """Send no more of a group."""
        self._unsent.pop(key, None)

    def set_room(self, has_room: bool) -> None:
        """Follow the transport's flow control."""
        self._has_room = has_room
        self._schedule()

    def _schedule(self) -> None:
        if self._unsent and self._has_room and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._send_piece)

    def _send_piece(self) -> None:
        self._is_scheduled = False
        if not self._unsent or self._transport.is_closing():
            return
        key = next(iter(self._unsent))
        pieces = self._unsent.pop(key)
        piece = next(pieces, None)
        if piece is not None:
            self._unsent[key] = pieces
            self._write(piece)
        self._schedule()

    def _write(self, requests: list[Request]) -> None:
        self._transport.write(frame(requests[0] if len(requests) == 1 else Siblings.of(requests)))


def _count_items(requests: list[Request]) -> Iterator[int]:
    """What each sequence adds to the ones before it."""
    prompt = None
    for request in requests:
        num_new_tokens = 0 if request.prompt is prompt else len(request.prompt)
        yield num_new_tokens + len(request.params.stop_token_ids) + _ITEMS_PER_SEQUENCE
        prompt = request.prompt


def _pieces(requests: list[Request]) -> Iterator[list[Request]]:
    piece: list[Request] = []
    num_items = 0
    for request, num_own_items in zip(requests, _count_items(requests), strict=True):
        if num_items >= _MAX_PIECE_ITEMS:
            yield piece
            piece = []
            num_items = 0
        piece.append(request)
        num_items += num_own_items
    yield piece
