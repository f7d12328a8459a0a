"""The HTTP process's end of the link to the engine."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from nybble_server.api.choice import Choice, Delta
from nybble_server.api.errors import ApiError
from nybble_server.api.metrics import Metrics
from nybble_server.engine.messages import Abort, Output, Update, frame


class Generation:
    """The choices of one HTTP request. Iterating gives their deltas, until all have finished."""

    def __init__(self, choices: list[Choice], arrived_s: float) -> None:
        self.choices, self.arrived_s = choices, arrived_s
        # Bounded by the tokens asked for, so a client that stops reading holds up nobody.
        self.events: asyncio.Queue[Delta | ApiError] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        num_open = len(self.choices)
        while num_open:
            event = await self.events.get()
            if isinstance(event, ApiError):
                raise event
            num_open -= event.finish_reason is not None
            yield event


@dataclass(slots=True)
class _Open:
    generation: Generation
    choice: Choice
    last_token_s: float | None = None


class EngineClient:
    """Text and metrics are worked out as tokens arrive, whether or not anyone is reading them."""

    def __init__(self, writer: asyncio.StreamWriter, metrics: Metrics) -> None:
        self._writer, self._metrics = writer, metrics
        self._open: dict[int, _Open] = {}

    def submit(self, generation: Generation) -> None:
        self._open |= {choice.request.id: _Open(generation, choice) for choice in generation.choices}
        self._writer.write(b"".join(frame(choice.request) for choice in generation.choices))

    def cancel(self, generation: Generation, error: ApiError, reason: str) -> None:
        """End whatever is left of it."""
        for choice in generation.choices:
            if choice.request.id in self._open:
                self._close(choice.request.id, reason, abort=True)
        generation.events.put_nowait(error)

    def cancel_all(self, error: ApiError) -> None:
        for generation in {entry.generation for entry in self._open.values()}:
            self.cancel(generation, error, "error")

    def receive(self, update: Update) -> None:
        self._metrics.set_load(update.load)
        for memory in update.memory or ():
            self._metrics.set_memory(memory)
        now_s = time.monotonic()
        for output in update.outputs:
            if entry := self._open.get(output.id):  # otherwise it crossed our abort
                self._deliver(entry, output, now_s)

    def _deliver(self, entry: _Open, output: Output, now_s: float) -> None:
        if output.finish_reason == "error":
            message = "The model's output was not finite for this request. On a GPU, try --dtype bfloat16."
            return self.cancel(entry.generation, ApiError(500, message), "error")
        metrics = self._metrics
        if entry.last_token_s is None:
            metrics.first_token.observe(now_s - entry.generation.arrived_s)
            metrics.queue_time.observe(output.queued_s or 0)
            metrics.prompt_tokens.inc(len(entry.choice.request.prompt))
        else:
            metrics.between_tokens.observe(now_s - entry.last_token_s)
        entry.last_token_s = now_s

        delta = entry.choice.advance(output)
        metrics.generation_tokens.inc(delta.num_generated)
        entry.generation.events.put_nowait(delta)
        if delta.finish_reason:
            self._close(output.id, delta.finish_reason, abort=output.finish_reason is None)
        return None

    def _close(self, request_id: int, reason: str, *, abort: bool) -> None:
        entry = self._open.pop(request_id)
        self._metrics.requests.labels(reason).inc()
        self._metrics.request_time.observe(time.monotonic() - entry.generation.arrived_s)
        if abort and not self._writer.is_closing():
            self._writer.write(frame(Abort(request_id)))
