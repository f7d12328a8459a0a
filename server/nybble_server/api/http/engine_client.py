"""The HTTP process's end of the link to the engine."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, cast

from nybble_server.api.errors import ApiError
from nybble_server.api.http.adapter_client import AdapterClient
from nybble_server.api.http.memory_budget import Claim
from nybble_server.api.http.metrics import Metrics, SequenceTiming
from nybble_server.api.http.outbox import Outbox
from nybble_server.api.protocols.reply import Reply
from nybble_server.engine.framing import FrameDecoder, frame
from nybble_server.engine.messages import (
    Abort,
    Failed,
    FromEngine,
    LoadAdapter,
    Located,
    Output,
    Ready,
    Starting,
    UnloadAdapter,
    Update,
    Vocabulary,
)
from nybble_server.text.detokenizer import Choice, Delta

MAX_UNREAD_TOKENS = 8192  # beyond what the socket's buffers hold
_BYTES_PER_TOKEN = 600  # of Python's objects for an unread one
_BYTES_PER_ALTERNATIVE = 120
_BYTES_PER_PROMPT_ALTERNATIVE = 240  # which has its rank and its text too

_STATUSES = {"queue_timeout": 503, "grammar": 400, "numerics": 500, "model_not_found": 404}

Notice = Starting | Located | Ready | Failed | Exception | None  # None: the link has closed


class Generation:
    """The choices of one HTTP request. Iterating gives their deltas, all that have come so far at a time."""

    def __init__(self, reply: Reply, arrived_s: float, claim: Claim) -> None:
        """`claim` has the size of the prepared request, and is kept up to date with the answer."""
        self.choices = reply.choices
        self.arrived_s = arrived_s
        self.timings = [SequenceTiming(arrived_s) for _ in reply.choices]
        self.has_started = False
        self.error: ApiError | None = None
        self.finish_reasons: list[str] = []
        self._unread: list[Delta] = []
        self._num_unread_tokens = 0
        self._num_taken_tokens = 0  # those that the reader is at
        self._news = asyncio.Event()
        self._reply = reply
        self._claim = claim
        self._prepared_bytes = claim.nbytes
        num_alternatives = reply.choices[0].request.params.logprobs or 0
        self._token_bytes = _BYTES_PER_TOKEN + _BYTES_PER_ALTERNATIVE * num_alternatives
        self._token_bytes += _BYTES_PER_PROMPT_ALTERNATIVE * (reply.prompt_logprobs or 0)

    @property
    def is_writing(self) -> bool:
        """Whether the reader is busy with deltas. Others can see that only while a write waits for the client."""
        return self._num_taken_tokens > 0

    @property
    def is_finished(self) -> bool:
        """Whether every choice has ended."""
        return len(self.finish_reasons) == len(self.choices)

    @property
    def is_left_unread(self) -> bool:
        """Whether the client has fallen too far behind its stream."""
        return self.is_writing and self._num_unread_tokens > MAX_UNREAD_TOKENS

    def start(self) -> None:
        """Note that the request has left the queue."""
        self.has_started = True
        self._news.set()

    def add(self, delta: Delta) -> None:
        """Hand a delta to the reader."""
        self._unread.append(delta)
        if delta.finish_reason:
            self.finish_reasons.append(delta.finish_reason)
        self._num_unread_tokens += max(len(delta.tokens), len(delta.prompt_logprobs), 1)
        self._news.set()

    def update_claim(self) -> None:
        """Count what the answer holds now. That may evict this request or another."""
        unwritten_bytes = self._token_bytes * (self._num_unread_tokens + self._num_taken_tokens)
        self._claim.resize(self._prepared_bytes + self._reply.num_held_bytes + unwritten_bytes)

    def fail(self, error: ApiError) -> None:
        """Make the reader raise `error`, after the deltas that came before it unless it is far behind."""
        if self.is_left_unread:
            self._unread = []
            self._num_unread_tokens = 0
        self.error = error
        self._news.set()

    async def wait_for_start(self, max_age_s: float | None) -> None:
        """Wait until the request leaves the queue, or is that old. Raises if it fails first."""
        timeout_s = None if max_age_s is None else max(1, self.arrived_s + max_age_s - time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._news.wait()
        if self.error:
            raise self.error.copy()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        self._num_taken_tokens = 0
        while not self._unread:
            if self.is_finished:
                raise StopAsyncIteration
            if self.error:
                raise self.error.copy()
            self._news.clear()
            await self._news.wait()
        deltas = self._unread
        self._unread = []
        self._num_taken_tokens = self._num_unread_tokens
        self._num_unread_tokens = 0
        return deltas


@dataclass(slots=True)
class _OpenSequence:
    generation: Generation
    choice: Choice
    timing: SequenceTiming


class EngineClient(asyncio.Protocol):
    """Sends requests to the engine, and turns its outputs into text and metrics whether or not anyone is reading.

    A protocol and not a stream reader, which would cost every token a timer and another turn of the event loop.
    """

    _transport: asyncio.Transport
    _outbox: Outbox

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._decoder: FrameDecoder[FromEngine] = FrameDecoder(FromEngine)
        self._heard_s = time.monotonic()
        self.notices: asyncio.Queue[Notice] = asyncio.Queue()
        self._request_ids = itertools.count()
        self._open: dict[int, _OpenSequence] = {}
        self.generations: set[Generation] = set()  # those that the engine has work for
        self.adapters = AdapterClient(self._send_command)

    @property
    def silent_s(self) -> float:
        """The time since the engine last sent anything."""
        return time.monotonic() - self._heard_s

    def adapters_in_use(self) -> Iterator[tuple[str | None, bool]]:
        """Each open request's LoRA adapter, and whether it has left the queue."""
        for generation in self.generations:
            yield generation.choices[0].request.adapter, generation.has_started

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._outbox = Outbox(self._transport)

    def pause_writing(self) -> None:
        self._outbox.set_room(False)

    def resume_writing(self) -> None:
        self._outbox.set_room(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self.notices.put_nowait(None if isinstance(exc, ConnectionError) else exc)

    def data_received(self, data: bytes) -> None:
        self._heard_s = time.monotonic()
        for message in self._decoder.feed(data):
            if isinstance(message, Update):
                self._receive(message, self._heard_s)
            else:
                self.notices.put_nowait(message)

    def send_vocabulary(self, tokenizer_json: str) -> None:
        """Give the engine the tokenizer for its grammars, without which it does not become ready."""
        self._transport.write(frame(Vocabulary(tokenizer_json)))

    def submit(self, generation: Generation) -> None:
        """Send a request's choices to the engine."""
        self.generations.add(generation)
        group_id = next(self._request_ids)
        for choice, timing in zip(generation.choices, generation.timings, strict=True):
            choice.request.id = next(self._request_ids)  # a forked process numbers them without knowing of others
            choice.request.group_id = group_id
            self._open[choice.request.id] = _OpenSequence(generation, choice, timing)
        self._outbox.send(generation, [choice.request for choice in generation.choices])

    def cancel(self, generation: Generation, error: ApiError, reason: str | None) -> None:
        """Abort whatever is left of a request. With no `reason`, it counts as refused and not as finished."""
        if generation not in self.generations:
            return
        self.generations.remove(generation)
        self._outbox.discard(generation)
        for choice in generation.choices:
            if choice.request.id in self._open:
                self._close(choice.request.id, reason)
        self._abort(generation.choices[0].request.id, len(generation.choices))
        generation.fail(error)

    def cancel_all(self, error: ApiError) -> None:
        """Fail every open request."""
        for generation in list(self.generations):
            self.cancel(generation, error, "error")
        self.adapters.cancel_all(error)

    def _send_command(self, command: LoadAdapter | UnloadAdapter) -> None:
        if self._transport.is_closing():
            raise ApiError(503, "The engine has stopped.")
        self._transport.write(frame(command))

    def _receive(self, update: Update, now_s: float) -> None:
        for reply in update.adapter_replies:
            self.adapters.receive(reply)
        self._metrics.record_step(update)
        for request_id in update.started:
            if request_id in self._open:
                self._open[request_id].generation.start()
        for output in update.outputs:
            if output.id in self._open:  # otherwise it crossed our abort
                self._deliver(self._open[output.id], output, now_s)

    def _deliver(self, entry: _OpenSequence, output: Output, now_s: float) -> None:
        generation = entry.generation
        failure = output.failure
        if failure:
            error = ApiError(_STATUSES[failure.kind], f"{failure.cause} {failure.remedy}", code=failure.kind)
            self.cancel(generation, error, "error" if generation.has_started else None)
            return
        if not output.has_only_scores:
            self._metrics.record_output(entry.timing, entry.choice.request, output, now_s)
        delta = entry.choice.advance(output)
        generation.add(delta)
        if delta.finish_reason:
            self._close(output.id, delta.finish_reason)
            if output.finish_reason is None:  # a stop string ended it
                self._abort(output.id, 1)
            if generation.is_finished:
                self.generations.remove(generation)
        elif generation.is_left_unread:
            message = f"The client left more than {MAX_UNREAD_TOKENS} tokens unread. Read the stream as it comes."
            self.cancel(generation, ApiError(408, message, code="slow_reader"), "abort")
        generation.update_claim()

    def _close(self, request_id: int, reason: str | None) -> None:
        entry = self._open.pop(request_id)
        if reason:
            self._metrics.record_end(entry.timing, entry.choice, reason, time.monotonic())

    def _abort(self, first_id: int, count: int) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(Abort(first_id, count)))
