"""The HTTP routes."""

from importlib import resources

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from nybble_model.errors import NybbleError
from nybble_server.api.errors import HUNG_UP, ApiError, as_api_error
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.middleware import AuthMiddleware, RequestRecord, error_response
from nybble_server.api.http.request_handler import RequestHandler
from nybble_server.api.protocols.body import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Json,
    TokenizeBody,
    TokenizeChatBody,
)
from nybble_server.api.protocols.messages import CountBody, MessagesBody, MessagesReply
from nybble_server.api.protocols.reply import ChatReply, CompletionReply, Reply, RequestContext
from nybble_server.api.protocols.responses import ResponsesBody, ResponsesReply
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.chat_processor import ChatProcessor

MAX_TOKENIZE_CHARS = 2 << 20

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_OPEN_PATHS = {"/livez", "/readyz", "/health", "/ping", "/metrics", *_PAGE}  # they need no key


def make_app(state: ServerState) -> ASGIApp:
    exchanges = RequestHandler(state)

    async def completions(http: Request) -> Response:
        return await exchanges.generate(http, _complete, is_chat=False)

    async def chat_completions(http: Request) -> Response:
        return await exchanges.generate(http, _chat)

    async def responses(http: Request) -> Response:
        return await exchanges.generate(http, _respond)

    async def messages(http: Request) -> Response:
        return await exchanges.generate(http, _message)

    async def count_tokens(http: Request) -> Response:
        return await exchanges.compute(http, _count_tokens)

    async def tokenize(http: Request) -> Response:
        return await exchanges.compute(http, _tokenize)

    async def detokenize(http: Request) -> Response:
        return await exchanges.compute(http, _detokenize)

    async def tokenizer_info(_: Request) -> Response:
        tokenizer = state.ready_chat().model.tokenizer
        template = tokenizer.template.source() if tokenizer.template else None
        unset = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        return JSONResponse(unset | tokenizer.named_tokens | {"chat_template": template})

    async def models(http: Request) -> Response:
        card = {"id": state.config.served_model_name, "object": "model", "created": state.started}
        card |= {"owned_by": "nybble", "max_model_len": state.ready_chat().model.max_model_len}
        state.check_model_name(name := http.path_params.get("name"))
        return JSONResponse(card if name else {"object": "list", "data": [card]})

    async def version(_: Request) -> Response:
        return JSONResponse({"version": state.version})

    async def live(_: Request) -> Response:
        state.check_live()
        return JSONResponse({"status": "ok"})

    async def ready(_: Request) -> Response:
        state.ready_chat()
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def page(http: Request) -> Response:
        name, media_type = _PAGE[http.scope["path"]]
        data = resources.files(__package__).joinpath("page", name).read_bytes()
        return Response(data, headers=_PAGE_HEADERS, media_type=media_type)

    async def refuse(http: Request, failure: Exception) -> Response:
        error = as_api_error(failure)
        has_run = "completion_tokens" in RequestRecord.of(http.scope).fields
        if http.method == "POST" and error.status not in (HUNG_UP, 500) and not has_run:
            state.metrics.record_refusal(error.status, error.code)
        return error_response(http.scope, error)

    posts = {
        "/v1/completions": completions,
        "/v1/chat/completions": chat_completions,
        "/v1/responses": responses,
        "/v1/messages": messages,
        "/v1/messages/count_tokens": count_tokens,
        "/tokenize": tokenize,
        "/detokenize": detokenize,
    }
    gets = {
        "/metrics": metrics,
        "/livez": live,
        **dict.fromkeys(("/readyz", "/health", "/ping"), ready),
        **dict.fromkeys(("/v1/models", "/v1/models/{name:path}"), models),
        "/tokenizer_info": tokenizer_info,
        "/version": version,
        **dict.fromkeys(_PAGE, page),
    }
    routes = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, handler) for path, handler in gets.items()]
    failures = (ApiError, NybbleError, ValidationError, HTTPException, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, refuse))
    return AuthMiddleware(app, state.config.api_key, {*posts, *gets}, _OPEN_PATHS)


def _complete(fields: Json, chat: ChatProcessor, context: RequestContext) -> Reply:
    body = CompletionBody.model_validate(fields)
    answer, own_grammar = body.shape()
    options = body.options(own_grammar if answer is None else f"start: {answer}")
    choices = chat.model.make_choices(
        body.prompts, options, add_special_tokens=body.add_special_tokens, default_max_tokens=16
    )
    return CompletionReply(context, body, choices)


def _chat(fields: Json, chat: ChatProcessor, context: RequestContext) -> Reply:
    return ChatReply(context, chat.prepare(ChatBody.model_validate(fields)))


def _respond(fields: Json, chat: ChatProcessor, context: RequestContext) -> Reply:
    body = ResponsesBody.model_validate(fields)
    return ResponsesReply(context, chat.prepare(body.as_chat()), body)


def _message(fields: Json, chat: ChatProcessor, context: RequestContext) -> Reply:
    return MessagesReply(context, chat.prepare(MessagesBody.model_validate(fields).as_chat()))


def _count_tokens(fields: Json, chat: ChatProcessor) -> Json:
    prompt = chat.render(CountBody.model_validate(fields).as_chat())
    return {"input_tokens": len(_encode(prompt, chat, add_special_tokens=False))}


def _tokenize(fields: Json, chat: ChatProcessor) -> Json:
    body = (TokenizeBody if fields.get("messages") is None else TokenizeChatBody).model_validate(fields)
    text = body.prompt if isinstance(body, TokenizeBody) else chat.render(body)
    ids = _encode(text, chat, add_special_tokens=body.add_special_tokens)
    spellings = list(map(chat.model.tokenizer.spelling, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": chat.model.max_model_len, "tokens": ids, "token_strs": spellings}


def _detokenize(fields: Json, chat: ChatProcessor) -> Json:
    ids = DetokenizeBody.model_validate(fields).tokens
    chat.model.check_ids(ids, "tokens")
    return {"prompt": chat.model.tokenizer.decode(ids)}


def _encode(text: str, chat: ChatProcessor, *, add_special_tokens: bool) -> list[int]:
    if len(text) > MAX_TOKENIZE_CHARS:
        raise RequestError(f"The text has {len(text)} characters.", f"Send {MAX_TOKENIZE_CHARS} at most.", "prompt")
    return chat.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
