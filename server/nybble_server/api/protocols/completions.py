"""OpenAI's /v1/completions."""

from typing import Annotated, Any, Literal, NotRequired, Self

import fastapi
from pydantic import Field, StrictInt, model_validator
from typing_extensions import TypedDict

from nybble_server.api.errors import ErrorReply
from nybble_server.api.protocols.body import Many
from nybble_server.api.protocols.choices import ChoiceFields, ChoicesReply, Envelope, Usage
from nybble_server.api.protocols.generation import GenerationBody, ranged
from nybble_server.api.protocols.route import Context, NonBlockingJsonRoute, RequestContext, error_responses
from nybble_server.engine.sampling_params import MAX_LOGPROBS
from nybble_server.text.conversation import Json
from nybble_server.text.detokenizer import Choice, Delta, Token
from nybble_server.text.prompt_logprobs import PositionLogprobs

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_EXAMPLE = {"prompt": "Once upon a time", "max_tokens": 32}

router = fastapi.APIRouter(route_class=NonBlockingJsonRoute, tags=["OpenAI"], responses=error_responses())


class CompletionBody(GenerationBody):
    """A request to continue one prompt or several."""

    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]] = Field(
        description="A text or a list of token ids, or a list of either."
    )
    logprobs: StrictInt | None = ranged(None, 0, MAX_LOGPROBS, "Report log-probabilities, with so many alternatives.")
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _refuse_tools(self) -> Self:
        self.refuse({"tools": (), "tool_choice": ("none", "auto"), "sanitize_control_tokens": ()})
        return self

    @property
    def prompts(self) -> list[Any]:
        """The prompts as a list, even if there is one."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class CompletionLogprobs(TypedDict):
    """Lists with an item for each token. An echoed prompt's first token has no log-probability."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ChoiceFields):
    """One sample of one prompt, or in a stream its next token."""

    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[PositionLogprobs]]


class Completion(Envelope):
    """An unstreamed completion."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage


class CompletionChunk(Envelope):
    """An event of a streamed completion. After the last one comes `[DONE]`, which is not JSON."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[Usage | None]


class CompletionReply(ChoicesReply):
    """Writes a `Completion`, or its chunks."""

    event_schema = CompletionChunk | ErrorReply
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(context, body, choices)
        self.num_prompt_copies = body.n
        self._unsent_prompts = {}
        if self._with_ids:
            self._unsent_prompts = {choice.index: choice.request.prompt for choice in choices}

    def whole(self) -> Json:
        reply = super().whole()
        for index, choice in enumerate(reply["choices"]):
            choice.update(self._prompt_logprobs_field(index))
        return reply

    def opening(self) -> bytes:
        return b""  # load tools would time it as a token

    def _add_content(self, choice: Json, delta: Delta) -> None:
        choice["text"] = delta.text
        if delta.index in self._unsent_prompts:
            choice["prompt_token_ids"] = self._unsent_prompts.pop(delta.index)

    def _logprobs(self, delta: Delta) -> CompletionLogprobs:
        return {
            "tokens": [self._token_text(token.id) for token in delta.tokens],
            "token_logprobs": [token.score.logprob if token.score else None for token in delta.tokens],
            "top_logprobs": [self._top_logprobs(token) for token in delta.tokens],
            "text_offset": [token.offset for token in delta.tokens],
        }

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        if token.score is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in [*token.score.alternatives, (token.id, token.score.logprob)]:
            top.setdefault(self._token_text(token_id), logprob)  # of two ids with one text, the likelier comes first
        return top


@router.post("/v1/completions", response_model=Completion)
def create_completion(
    body: Annotated[CompletionBody, fastapi.Body(examples=[_EXAMPLE])], context: Context
) -> CompletionReply:
    """Continue one prompt or several."""
    choices = context.chat.model.make_choices(
        body.prompts,
        body.options(grammar=body.answer_format().grammar),
        add_special_tokens=body.add_special_tokens,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
    )
    return CompletionReply(context, body, choices)
