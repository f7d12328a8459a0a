"""Response bodies in OpenAI's shapes, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from nybble_model.tokenizer import Tokenizer
from nybble_server.api.choice import Delta
from nybble_server.api.client import Generation
from nybble_server.api.errors import ApiError
from nybble_server.api.schemas import GenerationBody, StreamOptions

Json = dict[str, Any]


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: GenerationBody, model_name: str, tokenizer: Tokenizer) -> None:
        self._generation, self._tokenizer = generation, tokenizer
        self._stream_options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._with_logprobs = generation.choices[0].request.params.logprobs is not None
        self._num_prompt_tokens = sum(len(choice.request.prompt) for choice in generation.choices[:: body.n])
        self._num_generated = 0

    async def whole(self) -> bytes:
        by_choice: list[list[Delta]] = [[] for _ in self._generation.choices]
        async for delta in self._generation:
            by_choice[delta.index].append(delta)
            self._num_generated += delta.num_generated
        choices = [self._choice(Delta.join(deltas), streamed=False) for deltas in by_choice]
        return msgspec.json.encode(self._envelope | {"object": self.whole_object, "choices": choices} | self._usage())

    async def events(self) -> AsyncIterator[bytes]:
        for choice in self._opening():
            yield self._chunk([choice])
        try:
            async for delta in self._generation:
                self._num_generated += delta.num_generated
                # A chunk for every token, even one that adds no text yet: load tools time the chunks.
                yield self._chunk([self._choice(delta, streamed=True)])
            if self._stream_options.include_usage:
                yield self._chunk([])
        except ApiError as error:
            yield _event(error.body)
        yield b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json]) -> bytes:
        chunk = self._envelope | {"object": self.chunk_object, "choices": choices}
        if not choices or self._stream_options.continuous_usage_stats:
            return _event(chunk | self._usage())
        return _event(chunk | {"usage": None} if self._stream_options.include_usage else chunk)

    def _usage(self) -> Json:
        prompt, completion = self._num_prompt_tokens, self._num_generated
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        }

    def _choice(self, delta: Delta, *, streamed: bool) -> Json:
        return {
            "index": delta.index,
            **self._content(delta.text, streamed=streamed),
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _text(self, token_id: int) -> str:
        return self._tokenizer.token_bytes(token_id).decode(errors="replace")

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _content(self, text: str, *, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        tops: list[dict[str, float] | None] = []
        for token in delta.tokens:
            top: dict[str, float] = {}
            for id_, logprob in [*token.score.alternatives, (token.id, token.score.logprob)] if token.score else ():
                top.setdefault(self._text(id_), logprob)  # of two ids with one text, the likelier comes first
            tops.append(top or None)
        return {
            "tokens": [self._text(token.id) for token in delta.tokens],
            "token_logprobs": [token.score.logprob if token.score else None for token in delta.tokens],
            "top_logprobs": tops,
            "text_offset": [token.offset for token in delta.tokens],
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": choice.index, **opening} for choice in self._generation.choices]

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(id_: int, logprob: float) -> Json:
            return {"token": self._text(id_), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(id_))}

        content = []
        for token in delta.tokens:
            assert token.score is not None
            alternatives = [entry(*alternative) for alternative in token.score.alternatives]
            # An entry for every token, but joined bytes spell the content, which an end token is no part of.
            hidden: Json = {} if token.shown else {"bytes": []}
            content.append(entry(token.id, token.score.logprob) | hidden | {"top_logprobs": alternatives})
        return {"content": content}
