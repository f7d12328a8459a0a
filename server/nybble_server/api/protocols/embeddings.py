"""OpenAI's /v1/embeddings."""

import base64
import dataclasses
import time
from array import array
from typing import Annotated, Any, Literal, Self

import fastapi
import msgspec
from pydantic import Field, StrictInt, model_validator
from typing_extensions import TypedDict

from nybble_server.api.protocols.body import Many, ModelBody
from nybble_server.api.protocols.choices import PromptTokensDetails
from nybble_server.api.protocols.reply import Reply
from nybble_server.api.protocols.route import Context, JsonRoute, RequestContext, error_responses
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.embedding_inputs import EmbeddingInputs, EmbeddingOptions

MAX_INPUTS = 2048  # OpenAI's
MAX_NUMBERS = MAX_INPUTS * 4096  # in a reply. As JSON, with its one copy, they fit the server's memory for replies.

# Fields that would change the reply and that we do not implement, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("stream", "messages", "chat_template", "instruction", "input_type", "task", "truncate"), ()),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}
_OPTION_NAMES = [field.name for field in dataclasses.fields(EmbeddingOptions)]
_EXAMPLE = {"input": ["The capital of France is Paris.", "Water boils at 100 degrees."]}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["OpenAI"], responses=error_responses())


class EmbeddingBody(ModelBody):
    """A request to embed one input or several."""

    input: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]] = Field(
        description=f"A text or a list of token ids, or a list of up to {MAX_INPUTS} of either."
    )
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 is of little-endian float32.")
    dimensions: StrictInt | None = Field(None, description="Keep the first so many numbers, before normalizing.")
    normalize: bool | None = Field(None, description="Scale to a length of 1. Default: as the model's files say.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, to put before each text.")
    prompt: str | None = Field(None, description="A prompt of your own, in place of a named one.")
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, description="Cut an input to so many tokens. -1: to the limit.")
    truncation_side: Literal["left", "right"] | None = Field(None, description="The end that is cut off.")
    own_token_ids: bool = Field(
        False, description="Confirms that a list of lists of ids is in this model's vocabulary."
    )
    cache_salt: str | None = Field(None, description="Only requests with the same salt share cached prefixes.")
    priority: int = Field(0, description="A lower value leaves the queue first.")

    @model_validator(mode="before")
    @classmethod
    def _read_vllms_name(cls, data: Any) -> Any:
        """Newer vLLM spells normalize as use_activation."""
        if data.get("use_activation") is None:
            return data
        return data | {"normalize": data["use_activation"]}

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        self.refuse(_UNSUPPORTED)
        return self

    def inputs(self) -> list[Any]:
        """The inputs as a list, even if there is one."""
        if isinstance(self.input, str) or not self.input or isinstance(self.input[0], int):
            return [self.input]
        if len(self.input) > MAX_INPUTS:
            raise RequestError(f"input has {len(self.input)} items.", f"Send {MAX_INPUTS} at most.", "input")
        # Nothing tells LangChain's ids from the model's own, and they would give the embedding of another text.
        if isinstance(self.input[0], list) and not self.own_token_ids:
            raise RequestError(
                "input is a batch of token ids, which LangChain sends in OpenAI's vocabulary and not in this model's.",
                "Send text: give OpenAIEmbeddings check_embedding_ctx_length=False. "
                "If the ids are this model's own, set own_token_ids to true.",
                "input",
            )
        return list(self.input)


class Embedding(TypedDict):
    """The embedding of one input: its numbers, or their bytes in base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    """The tokens of all inputs, with their prompts and special tokens."""

    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class EmbeddingList(TypedDict):
    """The embeddings, in the order of the inputs."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class EmbeddingReply(Reply):
    """Writes an `EmbeddingList`. Each embedding is encoded as it comes, so that a large batch stalls no other reply."""

    def __init__(self, context: RequestContext, choices: list[Choice], *, is_base64: bool) -> None:
        super().__init__(context, choices)
        self._is_base64 = is_base64
        self._encoded: dict[int, msgspec.Raw] = {}  # by index
        self._num_encoded_bytes = 0

    @property
    def num_held_bytes(self) -> int:
        return 2 * self._num_encoded_bytes  # the finished JSON is a copy

    def collect(self, delta: Delta) -> None:
        assert delta.embedding is not None
        values = base64.b64encode(delta.embedding).decode() if self._is_base64 else array("f", delta.embedding).tolist()
        item: Embedding = {"object": "embedding", "index": delta.index, "embedding": values}
        self._encoded[delta.index] = msgspec.Raw(msgspec.json.encode(item))
        self._num_encoded_bytes += len(self._encoded[delta.index])

    def whole(self) -> Json:
        usage: EmbeddingUsage = {
            "prompt_tokens": self.num_prompt_tokens,
            "total_tokens": self.num_prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
        }
        return {
            "id": f"embd-{self._context.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self._context.model_name,
            "data": [self._encoded[choice.index] for choice in self.choices],
            "usage": usage,
        }


@router.post("/v1/embeddings", response_model=EmbeddingList)
def create_embeddings(
    body: Annotated[EmbeddingBody, fastapi.Body(examples=[_EXAMPLE])], context: Context
) -> EmbeddingReply:
    """Embed one input or several. The server must have loaded its model for that."""
    options = EmbeddingOptions(**{name: getattr(body, name) for name in _OPTION_NAMES})
    preparer = EmbeddingInputs(context.chat.model, options)
    inputs = body.inputs()
    if len(inputs) * preparer.width > MAX_NUMBERS:
        cause = f"The reply would have {len(inputs)} embeddings of {preparer.width} numbers."
        raise RequestError(cause, f"Send {MAX_NUMBERS // preparer.width} inputs at most.", "input")
    return EmbeddingReply(context, preparer.make_choices(inputs), is_base64=body.encoding_format == "base64")
