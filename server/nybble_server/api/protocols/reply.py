"""Response bodies in the shapes of OpenAI's completions and chats, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

import msgspec

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.body import GenerationBody, Json, StreamOptions, Tool
from nybble_server.text.answer_parser import AnswerPart
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.detokenizer import Choice, Delta

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestContext:
    request_id: str
    model_name: str
    tokenizer: Tokenizer


class Reply(ABC):
    """Either `whole` is called, or `opening`, then `events` for each delta, then `closing` or `failing`."""

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        self.choices, self.is_streamed, self.num_samples = choices, body.stream, body.n
        self._context = context
        self._first_samples = choices[:: body.n]  # a prompt counts once
        self.num_prompt_tokens = sum(len(choice.request.prompt) for choice in self._first_samples)
        self._num_generated = 0

    @property
    def num_cached_tokens(self) -> int:
        return sum(choice.num_cached for choice in self._first_samples)

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failing(self, error: ApiError) -> bytes: ...


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class _ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(context, body, choices)
        self._stream_options = body.stream_options or StreamOptions.model_construct()
        self._with_logprobs = choices[0].request.params.logprobs is not None
        self._with_ids, self._ids_for_text = body.return_token_ids, body.return_tokens_as_token_ids
        self._envelope = {
            "id": f"{self.id_prefix}-{context.request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model_name,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in self.choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = [self._choice(Delta.join(own)) for own in by_choice]
        return self._envelope | {"choices": choices} | self._usage()

    def events(self, delta: Delta) -> bytes:
        # A chunk for every token, even one that adds no text yet: load tools time the chunks.
        return self._chunk([self._choice(delta)])

    def closing(self) -> bytes:
        return self._chunk([]) + _DONE if self._stream_options.include_usage else _DONE

    def failing(self, error: ApiError) -> bytes:
        return _event(error.body) + _DONE

    def _chunk(self, choices: list[Json], **more: object) -> bytes:
        chunk = {**self._envelope, "choices": choices, **more}
        if not choices or self._stream_options.continuous_usage_stats:
            chunk |= self._usage()
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        return _event(chunk)

    def _usage(self) -> Json:
        prompt, completion = self.num_prompt_tokens, self._num_generated
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": self.num_cached_tokens}}}

    def _choice(self, delta: Delta) -> Json:
        self._num_generated += delta.num_generated
        choice: Json = {
            "index": delta.index,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._with_ids:
            choice["token_ids"] = [token.id for token in delta.tokens[len(delta.tokens) - delta.num_generated :]]
        return choice | self._content(delta)

    def _text(self, token_id: int) -> str:
        if self._ids_for_text:
            return f"token_id:{token_id}"
        return self._context.tokenizer.token_bytes(token_id).decode(errors="replace")

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(context, body, choices)
        self._unsent_prompts = {choice.index: choice.request.prompt for choice in choices if self._with_ids}

    def opening(self) -> bytes:
        return b""  # load tools would time it as a token

    def _content(self, delta: Delta) -> Json:
        if prompt := self._unsent_prompts.pop(delta.index, None):
            return {"text": delta.text, "prompt_token_ids": prompt}
        return {"text": delta.text}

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


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: RequestContext, chat: PreparedChat) -> None:
        super().__init__(context, chat.body, chat.choices)
        self._chat = chat
        self._parsers = [chat.make_parser() for _ in chat.choices] if chat.make_parser else []
        self._num_calls = [0] * len(chat.choices)
        self._prompt_ids = {"prompt_token_ids": chat.choices[0].request.prompt} if self._with_ids else {}

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | self._prompt_ids

    def opening(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk([{"index": c.index, **opening}], **self._prompt_ids) for c in self.choices)

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        ending = {}
        if self._parsers:
            parts = self._parsers[delta.index].feed(delta.text, final=delta.finish_reason is not None)
            message = self._message(delta.index, parts)
            # OpenAI and vLLM end a call that was asked for by name with "stop".
            is_named = isinstance(self._chat.body.tool_choice, Tool)
            if delta.finish_reason == "stop" and self._num_calls[delta.index] and not is_named:
                ending = {"finish_reason": "tool_calls"}
        if self.is_streamed:
            return {"delta": message or {"content": ""}, **ending}
        return {"message": {"role": "assistant", "content": None if message else ""} | message, **ending}

    def _message(self, index: int, parts: list[AnswerPart]) -> Json:
        message: Json = {}
        calls: list[Json] = []
        for kind, text in parts:
            if kind == "text":
                message["content"] = message.get("content", "") + text
            elif kind == "reasoning":
                if self._chat.body.include_reasoning:  # clients know it by one name or the other
                    message["reasoning"] = message["reasoning_content"] = text
            elif kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append({"id": self._chat.new_call_id("call_"), "type": "function", "function": function})
                if self.is_streamed:
                    calls[-1]["index"] = self._num_calls[index]
                self._num_calls[index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:  # the client joins what is repeated, so only the new arguments are sent
                calls.append({"index": self._num_calls[index] - 1, "function": {"arguments": text}})
        return message | {"tool_calls": calls} if calls else message

    def _logprobs(self, delta: Delta) -> Json:
        def entry(id_: int, logprob: float) -> Json:
            data = self._context.tokenizer.token_bytes(id_)
            return {"token": self._text(id_), "logprob": logprob, "bytes": list(data)}

        content = []
        for token in delta.tokens:
            assert token.score is not None
            alternatives = [entry(*alternative) for alternative in token.score.alternatives]
            # An entry for every token, but joined bytes spell the content, which an end token is no part of.
            hidden: Json = {} if token.shown else {"bytes": []}
            content.append(entry(token.id, token.score.logprob) | hidden | {"top_logprobs": alternatives})
        return {"content": content}
