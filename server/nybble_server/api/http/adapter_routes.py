"""vLLM's routes that load and unload LoRA adapters while the server runs."""

from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from nybble_server.api.errors import ApiError
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.small_body import read_small_body
from nybble_server.api.protocols.body import Body, read_json
from nybble_server.api.protocols.route import error_responses
from nybble_server.config import HttpConfig
from nybble_server.config.lora import check_adapter_name

B = TypeVar("B", bound=Body)

_MAX_BODY_BYTES = 16 << 10


class UnloadAdapterBody(Body):
    """An adapter to unload."""

    lora_name: str


class LoadAdapterBody(Body):
    """An adapter to load."""

    lora_name: str = Field(description="The name that requests then give as `model`.")
    lora_path: str = Field(min_length=1, description="A folder in that of --runtime-lora-dir, or relative to it.")
    load_inplace: bool = Field(False, description="Replace any adapter of that name.")


async def load_adapter(request: Request) -> Response:
    """Load a LoRA adapter from the server's folder of adapters."""
    state = ServerState.of(request)
    root = _root(state)
    body = await _read_body(request, LoadAdapterBody)
    check_adapter_name(body.lora_name)
    if body.lora_name in state.config.served_model_names:
        raise ApiError(400, f"{body.lora_name!r} is the base model's name. Choose another.", param="lora_name")
    await state.client.adapters.load(body.lora_name, body.lora_path, root, replaces=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload_adapter(request: Request) -> Response:
    """Unload a LoRA adapter. Its open requests finish with it."""
    state = ServerState.of(request)
    _root(state)
    body = await _read_body(request, UnloadAdapterBody)
    await state.client.adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def make_router(config: HttpConfig) -> APIRouter:
    """Both routes. While they are off, they only say so, and the OpenAPI document leaves them out."""
    router = APIRouter(tags=["Adapters"], responses=error_responses())
    for path, endpoint, body in (
        ("/v1/load_lora_adapter", load_adapter, LoadAdapterBody),
        ("/v1/unload_lora_adapter", unload_adapter, UnloadAdapterBody),
    ):
        content = {"application/json": {"schema": body.model_json_schema()}}
        router.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            response_class=PlainTextResponse,
            include_in_schema=config.runtime_lora_dir is not None,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )
    return router


def _root(state: ServerState) -> str:
    """The folder that adapters may come from. Raises unless the server takes such commands now."""
    if state.config.runtime_lora_dir is None:
        message = "This server does not change its adapters. Start it with --enable-lora and --runtime-lora-dir FOLDER."
        raise ApiError(404, message, code="runtime_lora_off")
    state.ready_chat()
    return str(state.config.runtime_lora_dir)


async def _read_body(request: Request, schema: type[B]) -> B:
    """As JSON whatever its content type, like the other routes' bodies."""
    data = await read_small_body(request, _MAX_BODY_BYTES)
    return schema.model_validate(read_json(data))
