"""The routes that describe the server: probes, metrics, the model and its tokenizer."""

from typing import Literal, NotRequired

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import with_config
from typing_extensions import TypedDict

from nybble_model.storage.provenance import adapted_fingerprint
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.protocols.route import error_responses

OPEN_PATHS = ("/livez", "/readyz", "/health", "/ping", "/metrics")  # probes and scrapers have no key

router = APIRouter(tags=["Server"])
_ERRORS = error_responses()


class ProbeStatus(TypedDict):
    """A probe that has passed."""

    status: Literal["ok"]


class ModelCard(TypedDict):
    """The served model under one of its names. `created` is when the server started.

    `revision` is its commit on the Hub, if that is known. `bits_per_weight` counts scales and zero points too.
    `fingerprint` is the same wherever the same files are served, and differs for other weights.
    A LoRA adapter also has its base as `parent`, and its path as `root`.
    """

    id: str
    object: Literal["model"]
    created: int
    owned_by: Literal["nybble"]
    max_model_len: int
    revision: str | None
    bits_per_weight: float
    fingerprint: str
    parent: NotRequired[str | None]
    root: NotRequired[str]


class ModelList(TypedDict):
    """The served model, once for each of its names, and then its LoRA adapters."""

    object: Literal["list"]
    data: list[ModelCard]


@with_config(extra="allow")
class TokenizerInfo(TypedDict):
    """The chat template and the named special tokens. A tokenizer may name more than these."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


class Version(TypedDict):
    """The version of nybble."""

    version: str


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """The Prometheus metrics."""
    return Response(ServerState.of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/livez", response_model=ProbeStatus, responses=_ERRORS)
async def liveness(request: Request) -> Response:
    """503 if the engine has stopped or is stuck."""
    ServerState.of(request).check_live()
    return JSONResponse(ProbeStatus(status="ok"))


@router.get("/ping", response_model=ProbeStatus, responses=_ERRORS)
@router.get("/health", response_model=ProbeStatus, responses=_ERRORS)
@router.get("/readyz", response_model=ProbeStatus, responses=_ERRORS)
async def readiness(request: Request) -> Response:
    """503 unless the server is live, has loaded its model and is not shutting down."""
    ServerState.of(request).ready_chat()
    return JSONResponse(ProbeStatus(status="ok"))


@router.get("/v1/models", response_model=ModelList, responses=_ERRORS)
async def list_models(request: Request) -> Response:
    """List the served model under each of its names, and its LoRA adapters."""
    state = ServerState.of(request)
    cards = [_model_card(state, name) for name in _model_names(state)]
    return JSONResponse(ModelList(object="list", data=cards))


@router.get("/v1/models/{name:path}", response_model=ModelCard, responses=_ERRORS)
async def get_model(request: Request, name: str) -> Response:
    """Describe the served model or one of its adapters. Another name gets 404."""
    if not name:  # the list's path with a slash after it
        return await list_models(request)
    state = ServerState.of(request)
    names = _model_names(state)
    if name not in names and name.removesuffix("/") in names:  # a trailing slash changes nothing
        name = name.removesuffix("/")
    card = _model_card(state, name)
    state.check_model_name(name)
    return JSONResponse(card)


@router.get("/tokenizer_info", response_model=TokenizerInfo, responses=_ERRORS)
async def tokenizer_info(request: Request) -> Response:
    """Give the tokenizer's special tokens and its chat template."""
    tokenizer = ServerState.of(request).ready_chat().model.tokenizer
    template = tokenizer.template.source() if tokenizer.template else None
    unset = {"bos_token": None, "eos_token": None, "pad_token": None}
    return JSONResponse({**unset, **tokenizer.named_tokens, "chat_template": template})


@router.get("/version", response_model=Version, responses=_ERRORS)
async def version(request: Request) -> Response:
    """Give the version of nybble."""
    return JSONResponse(Version(version=ServerState.of(request).version))


def _model_names(state: ServerState) -> tuple[str, ...]:
    return (*state.config.served_model_names, *state.client.adapters.by_name)


def _model_card(state: ServerState, name: str) -> ModelCard:
    model = state.ready_chat().model
    card: ModelCard = {
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "nybble",
        "max_model_len": model.max_model_len,
        "revision": model.labels["revision"] or None,
        "bits_per_weight": float(model.labels["bits_per_weight"]),
        "fingerprint": model.labels["fingerprint"],
    }
    adapters = state.client.adapters.by_name
    if name in adapters:
        card["parent"] = adapters[name].parent or state.config.served_model_name
        card["root"] = adapters[name].path
        card["fingerprint"] = adapted_fingerprint(card["fingerprint"], adapters[name].key)
    elif adapters:  # clients tell the base from its adapters by this
        card["parent"] = None
    return card
