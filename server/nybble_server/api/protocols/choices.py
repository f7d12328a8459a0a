"""What the replies of completions and chats share: an envelope around a list of choices, and the usage."""

import time
from abc import abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar, NotRequired

import msgspec
from typing_extensions import TypedDict

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.generation import GenerationBody
from nybble_server.api.protocols.reply import GeneratedReply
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
    system_fingerprint: str | None  # the checkpoint's, as in /v1/models


class ChoiceFields(TypedDict):
    """The fields of every choice. `stop_reason` is the stop string or the stop token that ended it."""

    index: int
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class _EncodedList:
    """A growing list, kept as JSON."""

    def __init__(self) -> None:
        self.json = bytearray(b"[]")

    def extend(self, items: object) -> int:
        """Append a list's items, and return how many bytes that has added."""
        size_before = len(self.json)
        if items:
            separator = b"" if self.json == b"[]" else b","
            self.json[-1:] = separator + msgspec.json.encode(items)[1:]
        return len(self.json) - size_before


class _CollectedChoice:
    """An unstreamed choice so far. It is kept as bytes, since Python's objects would take ten times the memory."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.token_ids = array("i")
        self._lists: defaultdict[str, _EncodedList] = defaultdict(_EncodedList)  # of log-probabilities
        self._num_list_bytes = 0

    @property
    def nbytes(self) -> int:
        return len(self.text) + self.token_ids.itemsize * len(self.token_ids) + self._num_list_bytes

    def add_logprobs(self, lists: Mapping[str, object]) -> None:
        for name, items in lists.items():
            self._num_list_bytes += self._lists[name].extend(items)

    def logprobs(self) -> dict[str, msgspec.Raw]:
        return {name: msgspec.Raw(items.json) for name, items in self._lists.items()}


class ChoicesReply(GeneratedReply):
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
        self._with_ids = self.returns_token_ids
        self._spells_tokens_as_ids = body.return_tokens_as_token_ids
        self._collected: defaultdict[int, _CollectedChoice] = defaultdict(_CollectedChoice)  # by index
        self._finished: dict[int, dict[str, msgspec.Raw]] = {}  # by index, with each field as JSON
        self._num_collected_bytes = 0
        self._prompt_logprobs: defaultdict[int, _EncodedList] = defaultdict(_EncodedList)  # by the prompt's index
        self._num_prompt_bytes = 0
        self._envelope = {
            "id": f"{self.id_prefix}-{context.request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model_name,
            "system_fingerprint": context.chat.model.labels.get("fingerprint"),
        }

    @property
    def num_held_bytes(self) -> int:
        # The finished JSON is a copy of what has been collected.
        return 2 * self._num_collected_bytes + (1 + self.num_prompt_copies) * self._num_prompt_bytes

    def collect(self, delta: Delta) -> None:
        self._num_generated += delta.num_generated
        if delta.prompt_logprobs:
            positions = self._prompt_logprobs[delta.index // self.num_samples]
            self._num_prompt_bytes += positions.extend(delta.prompt_logprobs)
        collected = self._collected[delta.index]
        self._num_collected_bytes -= collected.nbytes
        collected.text += delta.text.encode()
        if self._with_ids:
            collected.token_ids.extend(_generated_ids(delta))
        if self._with_logprobs:
            collected.add_logprobs(self._logprobs(delta))
        if delta.finish_reason is None:
            self._num_collected_bytes += collected.nbytes
            return
        del self._collected[delta.index]
        joined = replace(delta, text=collected.text.decode())
        logprobs = collected.logprobs() if self._with_logprobs else None
        fields = self._choice(joined, logprobs, collected.token_ids)
        encoded = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}
        self._finished[delta.index] = encoded
        self._num_collected_bytes += sum(len(name) + len(value) for name, value in encoded.items())

    def whole(self) -> Json:
        choices = [self._finished[choice.index] for choice in self.choices]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> bytes:
        self._num_generated += delta.num_generated
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        token_ids = _generated_ids(delta) if self._with_ids else ()
        # A chunk for every token, even one that adds no text yet: load tools time the chunks.
        return self._chunk({**self._envelope, "choices": [self._choice(delta, logprobs, token_ids)]})

    def closing(self) -> bytes:
        if not self._with_last_usage:
            return _DONE
        return _event({**self._envelope, "choices": [], "usage": self._usage()}) + _DONE

    def failing(self, error: ApiError) -> bytes:
        return _event(error.body) + _DONE

    def _prompt_logprobs_field(self, choice_index: int) -> dict[str, msgspec.Raw]:
        """The field `prompt_logprobs` for a choice's prompt, if it was asked for."""
        if self.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": msgspec.Raw(self._prompt_logprobs[choice_index // self.num_samples].json)}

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

    def _choice(self, delta: Delta, logprobs: Mapping[str, object] | None, token_ids: Iterable[int]) -> Json:
        choice: Json = {
            "index": delta.index,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._with_ids:
            choice["token_ids"] = list(token_ids)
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
        """The log-probabilities of the delta's tokens, as lists by name."""


def _generated_ids(delta: Delta) -> list[int]:
    num_echoed = len(delta.tokens) - delta.num_generated
    return [token.id for token in delta.tokens[num_echoed:]]


def _event(data: Mapping[str, object]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
