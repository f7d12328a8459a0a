"""What is noted of a request while it runs, for its line in the log and its span in a trace."""

import time
from dataclasses import dataclass, field

from starlette.types import Scope, Send

from nybble_server.api.http.engine_client import Generation
from nybble_server.api.protocols.reply import Reply


@dataclass(frozen=True, slots=True, kw_only=True)
class Latencies:
    """Where a request's time went. A phase that it did not reach is None.

    With several sequences, the first token is the earliest of any, and the last token the latest.
    """

    queue_s: float | None = None
    first_token_s: float | None = None  # from its arrival, so with reading and tokenizing its body
    prefill_s: float | None = None
    decode_s: float | None = None

    @staticmethod
    def of(generation: Generation, submitted_s: float) -> "Latencies":
        """Those of a generation that has just ended, and that went to the engine at `submitted_s`."""
        if not generation.has_started:
            return Latencies(queue_s=time.monotonic() - submitted_s)
        by_first_token = {each.first_token_s: each for each in generation.timings if each.first_token_s is not None}
        if not by_first_token:
            return Latencies()
        first_token_s = min(by_first_token)
        last_token_s = max(timing.last_token_s for timing in generation.timings)
        queue_s = by_first_token[first_token_s].queued_s
        return Latencies(
            queue_s=queue_s,
            first_token_s=first_token_s - generation.arrived_s,
            prefill_s=max(0.0, first_token_s - submitted_s - queue_s),
            decode_s=last_token_s - first_token_s,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """What a request asked of the engine, defaults included."""

    submitted_s: float
    max_tokens: int
    temperature: float
    top_p: float
    n: int
    num_sequences: int

    @staticmethod
    def of(reply: Reply) -> "Submission":
        """That of a request which goes to the engine now."""
        params = reply.choices[0].request.params
        return Submission(
            submitted_s=time.monotonic(),
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            n=reply.num_samples,
            num_sequences=len(reply.choices),
        )


@dataclass(slots=True)
class RequestRecord:
    """The facts of one request. It must hold no text that the client wrote, other than its id."""

    request_id: str
    arrived_s: float
    send: Send  # the server's own, without the layers around it
    fields: dict[str, str | int] = field(default_factory=dict)  # for the log: its token counts and how it ended
    fingerprint: str | None = None  # of the checkpoint, once it is admitted
    submission: Submission | None = None  # once it has gone to the engine
    latencies: Latencies = field(default_factory=Latencies)

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        """The record of the request that has this ASGI scope."""
        record: RequestRecord = scope["nybble.record"]
        return record

    def note_latencies(self, generation: Generation) -> None:
        """Keep the latencies of its generation, which has just ended."""
        assert self.submission is not None
        self.latencies = Latencies.of(generation, self.submission.submitted_s)
