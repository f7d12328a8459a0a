"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nybble_model.errors import NybbleError
from nybble_server.api.choice import Choice
from nybble_server.api.client import Generation
from nybble_server.api.errors import ApiError, as_api_error
from nybble_server.api.replies import ChatReply, CompletionReply, Reply
from nybble_server.api.schemas import ChatBody, CompletionBody, GenerationBody
from nybble_server.api.served import ServedModel
from nybble_server.api.service import Service

B = TypeVar("B", bound=GenerationBody)

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 4096  # a body this small is prepared in less time than a hand-over to a thread takes
_HUNG_UP = 499  # nginx's code; nobody is there to read it


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="nybble", openapi_url=None)
    model_name = service.config.served_model_name
    watchers: set[asyncio.Task[None]] = set()

    async def generate(
        http: Request, schema: type[B], prepare: Callable[[B, ServedModel], list[Choice]], reply_type: type[Reply]
    ) -> Response:
        arrived_s = time.monotonic()
        data = await _read_body(http)
        model = service.ready_model()

        def parse() -> tuple[B, list[Choice]]:
            body = schema.model_validate_json(data)
            if body.model and body.model != model_name:
                message = f"The model {body.model[:200]!r} is not served here. Use {model_name!r}, or leave it out."
                raise ApiError(404, message, param="model", code="model_not_found")
            return body, prepare(body, model)

        # All that can be refused is refused here, before a stream's 200 goes out.
        body, choices = parse() if len(data) <= _INLINE_BYTES else await asyncio.to_thread(parse)
        service.check_live()
        generation = Generation(choices, arrived_s)
        service.client.submit(generation)
        watcher = asyncio.create_task(cancel_on_disconnect(http, generation))
        watchers.add(watcher)  # the event loop holds tasks only weakly
        watcher.add_done_callback(watchers.discard)

        reply = reply_type(generation, body, model_name, model.tokenizer)
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.events(), media_type="text/event-stream", headers=headers)

    async def cancel_on_disconnect(http: Request, generation: Generation) -> None:
        """ASGI also reports a disconnect once the response is complete, so this always ends."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        service.client.cancel(generation, ApiError(_HUNG_UP, "The client hung up."), "abort")

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionBody, _completion_choices, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, ChatBody, _chat_choices, ChatReply)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": model_name, "object": "model", "created": service.started, "owned_by": "nybble"}
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": service.ready_model().max_model_len}]})

    @app.get("/livez")
    async def live() -> Response:
        service.check_live()
        return JSONResponse({"status": "ok"})

    @app.get("/readyz")
    @app.get("/health")
    async def ready() -> Response:
        service.ready_model()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def refuse(http: Request, failure: Exception) -> Response:
        error = as_api_error(failure)
        if http.method == "POST" and error.status not in (_HUNG_UP, 500):
            service.metrics.refusals.labels(error.status).inc()
        return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 503 else None)

    for kind in (ApiError, NybbleError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def _read_body(http: Request) -> bytearray:
    data = bytearray()
    try:
        async for chunk in http.stream():
            data += chunk
            if max(len(data), int(http.headers.get("content-length", 0))) > MAX_BODY_BYTES:
                raise ApiError(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at once.")
    except ClientDisconnect:
        raise ApiError(_HUNG_UP, "The client hung up.") from None
    return data


def _completion_choices(body: CompletionBody, model: ServedModel) -> list[Choice]:
    return model.make_choices(
        body.prompts, body.options(), add_special_tokens=body.add_special_tokens, default_max_tokens=16
    )


def _chat_choices(body: ChatBody, model: ServedModel) -> list[Choice]:
    prompt = model.render_chat([message.for_template() for message in body.messages], **body.template_options())
    return model.make_choices([prompt], body.options(), add_special_tokens=body.add_special_tokens)
