"""The interface of a reply that the engine fills, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.generation import GenerationBody
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.detokenizer import Choice, Delta

_BYTES_PER_KEPT_TOKEN = 100  # a string of its own, and its part of the joined text


class Reply(ABC):
    """Turns the deltas of a request's choices into one API's reply: `collect` is called for each, and then `whole`.

    The reply to a large body is made in another process, so a new one must be picklable.
    """

    def __init__(self, context: RequestContext, choices: list[Choice], num_samples: int = 1) -> None:
        self.choices = choices
        self.num_samples = num_samples
        self.is_streamed = False
        self.has_max_tokens = False
        self.returns_token_ids = False
        self.prompt_logprobs: int | None = None
        self.num_prompt_copies = 1  # how many times the reply holds each prompt's `prompt_logprobs`
        self._context = context
        self._first_samples = choices[::num_samples]  # a prompt counts once
        self.num_prompt_tokens = sum(len(choice.request.prompt) for choice in self._first_samples)
        self._num_generated = 0

    @property
    def num_cached_tokens(self) -> int:
        """The prompt tokens that came from the prefix cache."""
        return sum(choice.num_cached for choice in self._first_samples)

    @property
    def num_held_bytes(self) -> int:
        """The memory that it keeps of the answer so far, at most."""
        return _BYTES_PER_KEPT_TOKEN * self._num_generated

    @abstractmethod
    def collect(self, delta: Delta) -> None:
        """Add a delta to the unstreamed reply."""

    @abstractmethod
    def whole(self) -> Mapping[str, object]:
        """The unstreamed reply, once every delta is collected."""


class GeneratedReply(Reply):
    """A reply of generated text, which may be streamed instead.

    Then `opening` is called, `events` for each delta, and `closing` or `failing`. Each returns finished events.
    """

    event_schema: ClassVar[Any]  # the type of each event's data, for /openapi.json

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(context, choices, body.n)
        self.is_streamed = body.stream
        self.has_max_tokens = body.max_tokens is not None or "max_completion_tokens" in body.model_fields_set
        self.returns_token_ids = body.return_token_ids
        self.prompt_logprobs = body.prompt_logprobs

    @abstractmethod
    def opening(self) -> bytes:
        """The events before the first token."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """The events of one delta."""

    @abstractmethod
    def closing(self) -> bytes:
        """The events after the last token."""

    @abstractmethod
    def failing(self, error: ApiError) -> bytes:
        """The events that end a stream that has failed."""
