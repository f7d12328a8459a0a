"""Carries one POST request from its body to its last byte."""

import asyncio
from functools import partial

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from nybble_server.api.errors import ApiError, hung_up
from nybble_server.api.http.engine_client import Generation
from nybble_server.api.http.event_stream import ReplyStream
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.middleware import RequestRecord
from nybble_server.api.protocols.body import read_json
from nybble_server.api.protocols.reply import Reply
from nybble_server.api.protocols.route import JsonRoute, RequestContext
from nybble_server.text.detokenizer import Choice, Delta

MAX_BODY_BYTES = 16 << 20
MAX_SEQUENCE_ITEMS = 8 << 20  # the engine gets a copy of the prompt, the biases and the grammar for each sequence
_BODY_TIMEOUT_S = 60
# Work this small takes less time than a hand-over to a thread.
_INLINE_BYTES = 4096
_INLINE_DELTAS = 256


class RequestHandler:
    """Admits the requests of every JsonRoute, runs their endpoints, and fills their replies from the engine."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def handle(self, route: JsonRoute, request: Request) -> Response:
        """Answer one request."""
        state = self._state
        record = RequestRecord.of(request.scope)
        state.check_room()  # before the body is read, so that a refusal costs next to nothing
        data = await _read_body(request)
        with state.admit() as chat:
            context = RequestContext(request_id=record.request_id, model_name=state.config.served_model_name, chat=chat)
            if route.may_block or len(data) > _INLINE_BYTES:
                result = await asyncio.to_thread(self._run_endpoint, route, data, context)
            else:
                result = self._run_endpoint(route, data, context)
        if isinstance(result, Reply):
            return await self._generate(request, record, result)
        return Response(result, media_type="application/json")

    def _run_endpoint(self, route: JsonRoute, data: bytearray, context: RequestContext) -> Reply | bytes:
        fields = read_json(data)
        self._state.check_model_name(fields.get("model"))
        result = route.run(fields, context)
        if isinstance(result, Reply):
            _check_total_size(result.choices)
            return result
        return msgspec.json.encode(result)

    async def _generate(self, request: Request, record: RequestRecord, reply: Reply) -> Response:
        generation = Generation(reply.choices, record.arrived_s)
        self._state.submit(generation, reply.num_samples)
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, generation))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        # All that can be refused is refused by now, before a stream's 200 goes out.
        await generation.wait_for_start()
        if reply.is_streamed:
            return ReplyStream(reply, generation, on_end=partial(self._end, record, reply, generation))
        deltas: list[Delta] = []
        try:
            async for batch in generation:
                deltas += batch
        finally:
            self._end(record, reply, generation)

        def encode() -> bytes:
            return msgspec.json.encode(reply.whole(deltas))

        is_small = len(deltas) + len(deltas[0].tokens) <= _INLINE_DELTAS  # the first holds an echoed prompt
        body = encode() if is_small else await asyncio.to_thread(encode)
        return Response(body, media_type="application/json")

    async def _cancel_on_disconnect(self, request: Request, generation: Generation) -> None:
        """ASGI also reports a disconnect once the response is complete, so this always ends."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._abandon(generation)

    def _abandon(self, generation: Generation) -> None:
        if not generation.is_finished:
            self._state.client.cancel(generation, hung_up(), "abort")

    def _end(self, record: RequestRecord, reply: Reply, generation: Generation) -> None:
        """Nobody reads the generation any longer. Stop what is left of it, and note its outcome for the log."""
        self._abandon(generation)
        record.fields["prompt_tokens"] = reply.num_prompt_tokens
        record.fields["cached_tokens"] = reply.num_cached_tokens
        record.fields["completion_tokens"] = sum(choice.num_generated for choice in reply.choices)
        if generation.error:
            record.fields["error"] = generation.error.code
        else:
            record.fields["finish_reason"] = ",".join(sorted(set(generation.finish_reasons)))


def _check_total_size(choices: list[Choice]) -> None:
    params = choices[0].request.params
    shared = len(params.logit_bias) + len(params.stop_token_ids) + len(params.grammar or "")
    total = sum(len(choice.request.prompt) + shared for choice in choices)
    if total > MAX_SEQUENCE_ITEMS:
        message = f"The request's {len(choices)} sequences hold {total} tokens, biases and characters of schema."
        raise ApiError(413, f"{message} Split it into requests of at most {MAX_SEQUENCE_ITEMS}.")


async def _read_body(request: Request) -> bytearray:
    too_large = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at once."
    promised_bytes = int(request.headers.get("content-length", 0))
    if promised_bytes > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {_BODY_TIMEOUT_S} seconds.") from None
    except ClientDisconnect:
        raise hung_up() from None
    return data
