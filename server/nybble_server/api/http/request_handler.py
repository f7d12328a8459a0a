"""Carries one POST request from its body to its last byte."""

import asyncio
from functools import partial

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from nybble_server.api.errors import ApiError, hung_up
from nybble_server.api.http import connections, event_stream
from nybble_server.api.http.engine_client import Generation
from nybble_server.api.http.event_stream import ReplyStream
from nybble_server.api.http.interruption import Interruption
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.memory_budget import Claim
from nybble_server.api.http.preparation import Job, Preparer
from nybble_server.api.http.request_record import RequestRecord, Submission
from nybble_server.api.http.whole_response import WholeResponse
from nybble_server.api.protocols.reply import GeneratedReply, Reply
from nybble_server.api.protocols.route import JsonRoute, RequestContext

MAX_BODY_BYTES = 16 << 20


class RequestHandler:
    """Admits the requests of every JsonRoute, runs their endpoints, and fills their replies from the engine."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._preparer = Preparer()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def handle(self, route: JsonRoute, request: Request) -> Response:
        """Answer one request."""
        self._state.check_room()  # before the body is read, so that a refusal costs next to nothing
        interruption = Interruption()
        claim = self._state.reply_memory.claim(lambda: interruption.interrupt(_evicted()))
        try:
            async with interruption.scope():
                result, watcher = await self._prepare(route, request, interruption, claim)
            if isinstance(result, Reply):
                return await self._generate(request, result, watcher, claim)
            return WholeResponse(result, request.scope, claim)
        except BaseException:  # otherwise the response releases it
            claim.release()
            raise

    async def _prepare(
        self, route: JsonRoute, request: Request, interruption: Interruption, claim: Claim
    ) -> tuple[Reply | bytes, asyncio.Task[None]]:
        """Read the body and run the endpoint. Gives its result, and a task that ends when the client leaves."""
        state = self._state
        body_claim = state.incoming_memory.claim(lambda: interruption.interrupt(_evicted()))
        try:
            data = await _read_body(request, body_claim)
            watcher = asyncio.create_task(_wait_for_disconnect(request))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
            watcher.add_done_callback(lambda _: interruption.interrupt(hung_up()))
            with state.admit(interruption) as chat:
                record = RequestRecord.of(request.scope)
                record.fingerprint = chat.model.labels["fingerprint"]
                name = state.config.served_model_name
                context = RequestContext(request_id=record.request_id, model_name=name, chat=chat)
                job = Job(route=route, data=data, context=context, check_model_name=state.check_model_name)
                return await self._preparer.prepare(job, partial(state.reserve, claim)), watcher
        finally:
            body_claim.release()

    async def _generate(self, request: Request, reply: Reply, watcher: asyncio.Task[None], claim: Claim) -> Response:
        record = RequestRecord.of(request.scope)
        generation = Generation(reply, record.arrived_s, claim)
        self._state.submit(generation, reply.num_samples)
        record.submission = Submission.of(reply)
        if reply.choices[0].request.adapter is not None:
            record.fields["adapter"] = reply.choices[0].request.adapter
        watcher.add_done_callback(lambda _: self._abandon(generation))
        claim.on_evicted = partial(self._evict, request, generation)

        # Whatever is refused by now has its own status. A stream that waits longer must begin, to be kept alive.
        try:
            await generation.wait_for_start(event_stream.KEEP_ALIVE_S if reply.is_streamed else None)
        except ApiError:
            record.note_latencies(generation)
            raise
        if isinstance(reply, GeneratedReply) and reply.is_streamed:
            return ReplyStream(reply, generation, claim, on_end=partial(self._end, record, reply, generation))
        try:
            async for deltas in generation:
                for delta in deltas:
                    reply.collect(delta)
        finally:
            self._end(record, reply, generation)
        return WholeResponse(msgspec.json.encode(reply.whole()), request.scope, claim)

    def _abandon(self, generation: Generation) -> None:
        if not generation.is_finished:
            self._state.client.cancel(generation, hung_up(), "abort")

    def _evict(self, request: Request, generation: Generation) -> None:
        self._state.client.cancel(generation, _evicted(), "abort")
        if generation.is_writing:  # its memory would stay for as long as the client takes to read the error
            connections.abort_connection(request.scope)

    def _end(self, record: RequestRecord, reply: Reply, generation: Generation) -> None:
        """Nobody reads the generation any longer. Stop what is left of it, and note its outcome for the log."""
        self._abandon(generation)
        record.note_latencies(generation)
        record.fields["prompt_tokens"] = reply.num_prompt_tokens
        record.fields["cached_tokens"] = reply.num_cached_tokens
        record.fields["completion_tokens"] = sum(choice.num_generated for choice in reply.choices)
        error = generation.error
        if error is None:
            record.fields["finish_reason"] = ",".join(sorted(set(generation.finish_reasons)))
            return
        record.fields["error"] = error.code or str(error.status)
        if not generation.has_started and error.code == "queue_timeout":  # a stream that had to begin in the queue
            self._state.metrics.record_refusal(error.status, error.code)


def _evicted() -> ApiError:
    message = "The server's memory for requests is full, and this one holds the most. Try again, or send less at once."
    return ApiError(429, message, code="memory_full")


async def _wait_for_disconnect(request: Request) -> None:
    """ASGI also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _read_body(request: Request, claim: Claim) -> bytearray:
    too_large = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at once."
    promised_bytes = int(request.headers.get("content-length", 0))
    if promised_bytes > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(connections.BODY_TIMEOUT_S):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
                claim.resize(len(data))
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {connections.BODY_TIMEOUT_S:g} seconds.") from None
    except ClientDisconnect:
        raise hung_up() from None
    return data
