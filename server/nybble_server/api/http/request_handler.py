"""Carries one request from its body to its last byte."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from nybble_server.api.errors import HUNG_UP, ApiError
from nybble_server.api.http.engine_client import Generation
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.middleware import RequestRecord
from nybble_server.api.protocols.body import Json
from nybble_server.api.protocols.reply import Reply, RequestContext
from nybble_server.text.chat_processor import ChatProcessor
from nybble_server.text.detokenizer import Choice
from nybble_server.text.json_input import read_json

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_SEQUENCE_ITEMS = 8 << 20  # the engine gets a copy of the prompt, the biases and the grammar for each sequence
_BODY_TIMEOUT_S = 60
# Work this small takes less time than a hand-over to a thread.
_INLINE_BYTES = 4096
_INLINE_DELTAS = 256


class _EventStream(Response):
    """A step leaves the CPU's caches cold, so each layer that a token passes costs microseconds. This skips them."""

    def __init__(self, reply: Reply, generation: Generation) -> None:
        self._reply, self._generation = reply, generation
        self.status_code, self.media_type = 200, "text/event-stream"
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, record = self._reply, RequestRecord.of(scope)

        def body(data: bytes, *, more: bool = True) -> Message:
            return {"type": "http.response.body", "body": data, "more_body": more}

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            if opening := reply.opening():
                await send(body(opening))
            async for deltas in self._generation:
                await record.send(body(b"".join(map(reply.events, deltas))))
            ending = reply.closing()
        except ApiError as error:
            ending = reply.failing(error)
        finally:
            _note(record, reply, self._generation)
        await send(body(ending, more=False))


class RequestHandler:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def compute(self, http: Request, work: Callable[[Json, ChatProcessor], Json]) -> Response:
        """Answer without the engine."""
        body = await self._prepare(http, lambda fields, chat: msgspec.json.encode(work(fields, chat)), may_wait=True)
        return Response(body, media_type="application/json")

    async def generate(
        self, http: Request, prepare: Callable[[Json, ChatProcessor, RequestContext], Reply], *, is_chat: bool = True
    ) -> Response:
        state, record = self._state, RequestRecord.of(http.scope)

        def work(fields: Json, chat: ChatProcessor) -> Reply:
            name = state.config.served_model_name
            context = RequestContext(request_id=record.request_id, model_name=name, tokenizer=chat.model.tokenizer)
            reply = prepare(fields, chat, context)
            _check_total_size(reply.choices)
            return reply

        reply = await self._prepare(http, work, may_wait=is_chat)
        generation = Generation(reply.choices, record.arrived_s)
        state.submit(generation, reply.num_samples)
        watcher = asyncio.create_task(self._cancel_on_disconnect(http, generation))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        # All that can be refused is refused by now, before a stream's 200 goes out.
        await generation.wait_for_start()
        if reply.is_streamed:
            return _EventStream(reply, generation)
        try:
            deltas = [delta async for batch in generation for delta in batch]
        finally:
            _note(record, reply, generation)

        def encode() -> bytes:
            return msgspec.json.encode(reply.whole(deltas))

        is_small = len(deltas) + len(deltas[0].tokens) <= _INLINE_DELTAS
        return Response(encode() if is_small else await asyncio.to_thread(encode), media_type="application/json")

    async def _prepare(self, http: Request, work: Callable[[Json, ChatProcessor], T], *, may_wait: bool) -> T:
        state = self._state
        state.check_room()  # before the body is read, so that a refusal costs next to nothing
        data = await _read_body(http)

        def parse(chat: ChatProcessor) -> T:
            fields = read_json(data)
            state.check_model_name(fields.get("model"))
            return work(fields, chat)

        with state.admit() as chat:
            return await asyncio.to_thread(parse, chat) if may_wait or len(data) > _INLINE_BYTES else parse(chat)

    async def _cancel_on_disconnect(self, http: Request, generation: Generation) -> None:
        """ASGI also reports a disconnect once the response is complete, so this always ends."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._state.client.cancel(generation, ApiError(HUNG_UP, "The client hung up.", code="hung_up"), "abort")


def _check_total_size(choices: list[Choice]) -> None:
    params = choices[0].request.params
    shared = len(params.logit_bias) + len(params.stop_token_ids) + len(params.grammar or "")
    if (total := sum(len(choice.request.prompt) + shared for choice in choices)) > MAX_SEQUENCE_ITEMS:
        message = f"The request's {len(choices)} sequences hold {total} tokens, biases and characters of schema."
        raise ApiError(413, f"{message} Split it into requests of at most {MAX_SEQUENCE_ITEMS}.")


def _note(record: RequestRecord, reply: Reply, generation: Generation) -> None:
    record.fields |= {
        "prompt_tokens": reply.num_prompt_tokens,
        "cached_tokens": reply.num_cached_tokens,
        "completion_tokens": sum(choice.num_generated for choice in reply.choices),
    }
    if generation.error:
        record.fields["error"] = generation.error.code
    else:
        record.fields["finish_reason"] = ",".join(sorted(set(generation.finish_reasons)))


async def _read_body(http: Request) -> bytearray:
    data, promised = bytearray(), int(http.headers.get("content-length", 0))
    too_large = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at once."
    if promised > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in http.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {_BODY_TIMEOUT_S} seconds.") from None
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "The client hung up.", code="hung_up") from None
    return data
