"""The FastAPI route class of every request that has a JSON body."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from nybble_server.api.errors import ErrorReply
from nybble_server.text.chat_processor import ChatProcessor
from nybble_server.text.conversation import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestContext:
    """What an endpoint needs besides the request's body."""

    request_id: str
    model_name: str
    chat: ChatProcessor


# JsonRoute passes the context itself. Calling it a dependency keeps it out of the request's schema.
Context = Annotated[RequestContext, Depends(lambda: None)]


class JsonRoute(APIRoute):
    """A route that validates its body and runs its endpoint in a thread, whatever the content type.

    FastAPI's own handler would validate on the event loop, where a large body stalls every stream, and would refuse
    `curl -d`, which calls its body a form. The endpoint is `def endpoint(body: Schema, context: Context)`. It returns
    JSON, or a `Reply` for the engine to fill. `RequestHandler`, in the app's state, does the reading and the writing.
    """

    may_block = True  # on the chat template's process, so that even a small body needs the thread

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        hints = get_type_hints(self.endpoint, include_extras=True)
        self.return_type = hints["return"]
        self._body_adapter: TypeAdapter[Any] = TypeAdapter(hints["body"])

        async def handle(request: Request) -> Response:
            response: Response = await request.app.state.request_handler.handle(self, request)
            return response

        return handle

    def run(self, fields: Json, context: RequestContext) -> Any:
        """Validate the decoded body and call the endpoint."""
        return self.endpoint(self._body_adapter.validate_python(fields), context)


class NonBlockingJsonRoute(JsonRoute):
    """A JsonRoute whose endpoint waits for nothing, so that a small body is quicker without the thread."""

    may_block = False


def error_responses(schema: object = ErrorReply) -> dict[int | str, Json]:
    """The `responses` of a route whose errors have this schema."""
    return {
        "4XX": {"model": schema, "description": "A bad request, a missing key or a full queue."},
        "5XX": {"model": schema, "description": "The server is loading, shutting down or has failed."},
    }
