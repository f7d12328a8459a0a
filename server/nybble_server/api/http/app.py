"""The FastAPI application."""

import fastapi
from pydantic import ValidationError
from sse_starlette.sse import AppStatus
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from nybble_model.errors import NybbleError
from nybble_server.api.errors import HUNG_UP, ApiError, as_api_error
from nybble_server.api.http import adapter_routes, markdown, openapi, pages, status_routes
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.middleware import AuthMiddleware, error_response
from nybble_server.api.http.origins import OriginPolicy
from nybble_server.api.http.request_handler import RequestHandler
from nybble_server.api.http.request_record import RequestRecord
from nybble_server.api.http.root_path import RootPathMiddleware
from nybble_server.api.protocols import chat, completions, embeddings, messages, responses, tokenizer
from nybble_server.config import HttpConfig

# Routes are tried in this order, so the busiest come first.
_ROUTERS = (
    completions.router,
    chat.router,
    embeddings.router,
    responses.router,
    messages.router,
    tokenizer.router,
    status_routes.router,
    pages.router,
)
_OPEN_PATHS = {*status_routes.OPEN_PATHS, *pages.FILES, openapi.PATH}  # they need no key
_PROBE_PATHS = set(status_routes.OPEN_PATHS) - {"/metrics"}
_FAILURES = (ApiError, NybbleError, ValidationError, HTTPException, Exception)


def make_app(state: ServerState) -> ASGIApp:
    """The application of one server, inside the middleware that checks the key and answers for CORS."""
    # On a signal sse-starlette would cut every stream, and our drain lets them finish.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    app = fastapi.FastAPI(
        title="nybble",
        version=state.version,
        description="An inference server for low-bit language models. Unknown fields pass, and null means unset.",
        openapi_url=None,  # FastAPI's own pages load from the internet, and it would build its schema on the event loop
        servers=[{"url": state.config.root_path}] if state.config.root_path else None,
        redirect_slashes=False,  # behind a proxy, a redirect would have the wrong scheme and host
        exception_handlers=dict.fromkeys(_FAILURES, _refuse),
        # Its telemetry would record validation errors, which quote prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for router in (*_ROUTERS, adapter_routes.make_router(state.config)):
        app.router.routes += router.routes  # include_router would build each route again, and add a step to matching
    document = openapi.OpenApiDocument(app, needs_key=state.config.needs_key, open_paths=_OPEN_PATHS)
    app.add_route(openapi.PATH, document.send)
    app.add_route(markdown.PATH, markdown.MarkdownEndpoint().send, methods=["POST"])
    app.state.server = state
    app.state.request_handler = RequestHandler(state)
    known_paths = {route.path for route in app.routes if isinstance(route, fastapi.routing.APIRoute)}
    allowed_origins = state.config.allowed_origins or frozenset()
    origins = OriginPolicy(state.config.host, allowed_origins, _PROBE_PATHS)
    guarded = AuthMiddleware(app, state, origins=origins, paths=known_paths, open_paths=_OPEN_PATHS)
    outermost = _with_cors(guarded, state.config)
    if state.config.root_path:
        return RootPathMiddleware(outermost, state.config.root_path, known_paths | _OPEN_PATHS)
    return outermost


def _with_cors(guarded: ASGIApp, config: HttpConfig) -> ASGIApp:
    """CORS goes around the key check, since a preflight has no key, and a page must be able to read a 401."""
    if not config.allowed_origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=config.allowed_origins,
        allow_methods=["GET", "POST"] if config.allowed_methods is None else sorted(config.allowed_methods),
        allow_headers=["*"] if config.allowed_headers is None else config.allowed_headers,
        allow_credentials=config.allow_credentials,
        allow_private_network=True,
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


async def _refuse(request: fastapi.Request, failure: Exception) -> fastapi.Response:
    error = as_api_error(failure)
    has_run = "completion_tokens" in RequestRecord.of(request.scope).fields
    if request.method == "POST" and error.status not in (HUNG_UP, 500) and not has_run:
        ServerState.of(request).metrics.record_refusal(error.status, error.code)
    return error_response(request.scope, error)
