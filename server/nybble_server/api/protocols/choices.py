"""What the replies of completions and chats share: an envelope around a list of choices, and the usage."""

import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NotRequired

import msgspec
from typing_extensions import TypedDict

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.generation import GenerationBody
from nybble_server.api.protocols.reply import Reply
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.conversation import Json
from nybble_server.text.detokenizer import Choice, Delta

_DONE = b"data: [DONE]\n\n"


class PromptTokensDetails(TypedDict):
    """How much of the prompt came from the prefix cache."""

    cached_tokens: int


class Usage(TypedDict):
    """A request's token counts. A prompt counts once, whatever `n` is."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(TypedDict):
    """The fields of every reply and chunk."""

    id: str
    created: int
    model: str


class ChoiceFields(TypedDict):
    """The fields of every choice. `stop_reason` is the stop string or the stop token that ended it."""

    index: int
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class ChoicesReply(Reply):
    """A reply that is a list of choices. Its stream has one chunk for each token, and ends with `[DONE]`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(context, body, choices)
        stream_options = body.stream_options
        self._with_last_usage = stream_options is not None and stream_options.include_usage
        self._with_running_usage = stream_options is not None and stream_options.continuous_usage_stats
        self._with_logprobs = choices[0].request.params.logprobs is not None
        self._with_ids = body.return_token_ids
        self._spells_tokens_as_ids = body.return_tokens_as_token_ids
        self._envelope = {
            "id": f"{self.id_prefix}-{context.request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model_name,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta) for delta in Delta.join_by_choice(deltas)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> bytes:
        # A chunk for every token, even one that adds no text yet: load tools time the chunks.
        return self._chunk({**self._envelope, "choices": [self._choice(delta)]})

    def closing(self) -> bytes:
        if not self._with_last_usage:
            return _DONE
        return _event({**self._envelope, "choices": [], "usage": self._usage()}) + _DONE

    def failing(self, error: ApiError) -> bytes:
        return _event(error.body) + _DONE

    def _chunk(self, chunk: Json) -> bytes:
        if self._with_running_usage:
            chunk["usage"] = self._usage()
        elif self._with_last_usage:
            chunk["usage"] = None
        return _event(chunk)

    def _usage(self) -> Usage:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self.num_prompt_tokens + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
        }

    def _choice(self, delta: Delta) -> Json:
        self._num_generated += delta.num_generated
        choice: Json = {
            "index": delta.index,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._with_ids:
            num_echoed = len(delta.tokens) - delta.num_generated
            choice["token_ids"] = [token.id for token in delta.tokens[num_echoed:]]
        self._add_content(choice, delta)
        return choice

    def _token_bytes(self, token_id: int) -> bytes:
        return self._context.chat.model.tokenizer.token_bytes(token_id)

    def _token_text(self, token_id: int) -> str:
        if self._spells_tokens_as_ids:
            return f"token_id:{token_id}"
        return self._token_bytes(token_id).decode(errors="replace")

    @abstractmethod
    def _add_content(self, choice: Json, delta: Delta) -> None:
        """Put the delta's text into `choice`."""

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Mapping[str, object]:
        """The log-probabilities of the delta's tokens."""


def _event(data: Mapping[str, object]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
