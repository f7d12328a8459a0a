"""/openapi.json: FastAPI's document, with the streams' events and the API key added."""

import asyncio
import copy
from collections.abc import Collection
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from pydantic import TypeAdapter

from nybble_server.api.protocols.reply import GeneratedReply
from nybble_server.api.protocols.route import JsonRoute
from nybble_server.text.conversation import Json

PATH = "/openapi.json"

_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class OpenApiDocument:
    """Builds an app's document when it is first asked for, in a thread, so that neither start-up nor streams wait."""

    def __init__(self, app: FastAPI, *, needs_key: bool, open_paths: Collection[str]) -> None:
        self._app = app
        self._needs_key = needs_key
        self._open_paths = open_paths
        self._lock = asyncio.Lock()
        self._encoded: bytes | None = None

    async def send(self, request: Request) -> Response:
        """The endpoint of the document."""
        async with self._lock:
            if self._encoded is None:
                self._encoded = await asyncio.to_thread(self._build)
        return Response(self._encoded, media_type="application/json")

    def _build(self) -> bytes:
        document = copy.deepcopy(self._app.openapi())
        for route in self._app.routes:
            if isinstance(route, JsonRoute) and issubclass(route.return_type, GeneratedReply):
                _add_events(document, route.path, route.return_type.event_schema)
        if self._needs_key:
            _add_key(document, self._open_paths)
        return msgspec.json.encode(document)


def _add_events(document: Json, path: str, event_schema: Any) -> None:
    """FastAPI documents a route as either JSON or a stream. Ours are both, as the request chooses."""
    schema = TypeAdapter(event_schema).json_schema(ref_template="#/components/schemas/{model}", mode="serialization")
    document["components"]["schemas"] |= schema.pop("$defs")
    success = document["paths"][path]["post"]["responses"]["200"]
    success["description"] = "The reply, or with `stream` server-sent events, whose schema is that of each one's data."
    success["content"]["text/event-stream"] = {"schema": schema}


def _add_key(document: Json, open_paths: Collection[str]) -> None:
    """The middleware checks the key, so FastAPI knows nothing of it."""
    document["components"]["securitySchemes"] = _KEY_SCHEMES
    for path, operations in document["paths"].items():
        if path not in open_paths:
            for operation in operations.values():
                operation["security"] = [{name: []} for name in _KEY_SCHEMES]
