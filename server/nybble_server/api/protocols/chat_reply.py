"""The reply of /v1/chat/completions."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from nybble_server.api.errors import ErrorReply
from nybble_server.api.protocols.choices import ChoiceFields, ChoicesReply, Envelope, Usage
from nybble_server.api.protocols.generation import GenerationBody
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.answer_parts import AnswerPart
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.conversation import Json
from nybble_server.text.detokenizer import Delta, Token
from nybble_server.text.prompt_logprobs import PositionLogprobs

FinishReason = Literal["stop", "length", "tool_calls"]

_ARGUMENTS_KEYS = {"function": "arguments", "custom": "input"}  # by the type of call


class TopLogprob(TypedDict):
    """A token's log-probability. `bytes` may be part of a character."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """A generated token with its likeliest alternatives."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """An entry for every generated token."""

    content: list[TokenLogprob]


class ChatFunction(TypedDict):
    """The function of a call. Its arguments are JSON text, as the model wrote it."""

    name: str
    arguments: str


class ChatToolCall(TypedDict):
    """A call that the model has made."""

    id: str
    type: Literal["function"]
    function: ChatFunction


class ChatCustomInput(TypedDict):
    """The tool of a custom call, and its plain text."""

    name: str
    input: str


class ChatCustomCall(TypedDict):
    """A call of a custom tool."""

    id: str
    type: Literal["custom"]
    custom: ChatCustomInput


class ChatAnswer(TypedDict):
    """The assistant's turn. Clients know its reasoning by one name or the other, so it is under both."""

    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatToolCall | ChatCustomCall]]


class ChatChoice(ChoiceFields):
    """One sample."""

    message: ChatAnswer
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(Envelope):
    """An unstreamed chat completion."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[PositionLogprobs]]


class ChatFunctionDelta(TypedDict):
    """More of a call's arguments. The name comes only once."""

    name: NotRequired[str]
    arguments: str


class ChatCustomInputDelta(TypedDict):
    """More of a custom call's text. The name comes only once."""

    name: NotRequired[str]
    input: str


class ChatToolCallDelta(TypedDict):
    """More of the call at `index`. The id and the type come only once."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[ChatFunctionDelta]
    custom: NotRequired[ChatCustomInputDelta]


class ChatAnswerDelta(TypedDict, total=False):
    """What one token adds to the assistant's turn."""

    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[ChatToolCallDelta]


class ChatChunkChoice(TypedDict):
    """The next token of one sample, or its opening."""

    index: int
    delta: ChatAnswerDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]


class ChatCompletionChunk(Envelope):
    """An event of a streamed chat completion. After the last one comes `[DONE]`, which is not JSON."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]
    prompt_token_ids: NotRequired[list[int]]


class ChatReply(ChoicesReply):
    """Writes a `ChatCompletion`, or its chunks."""

    event_schema = ChatCompletionChunk | ErrorReply
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, context: RequestContext, body: GenerationBody, chat: PreparedChat, *, include_reasoning: bool
    ) -> None:
        super().__init__(context, body, chat.choices)
        self._chat = chat
        self._include_reasoning = include_reasoning
        self._parsers = [AnswerParser(chat.syntax) for _ in chat.choices] if chat.syntax.markers else None
        self._num_calls = [0] * len(chat.choices)
        self._call_types = ["function"] * len(chat.choices)  # of each choice's latest call
        self._prompt_ids = {"prompt_token_ids": chat.choices[0].request.prompt} if self._with_ids else {}

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids | self._prompt_logprobs_field(0)

    def opening(self) -> bytes:
        chunks = []
        for choice in self.choices:
            opening: ChatChunkChoice = {
                "index": choice.index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            chunks.append(self._chunk({**self._envelope, "choices": [opening], **self._prompt_ids}))
        return b"".join(chunks)

    def _add_content(self, choice: Json, delta: Delta) -> None:
        message: Json = {"content": delta.text}
        if self._parsers is not None:
            parts = self._parsers[delta.index].feed(
                delta.text, final=delta.finish_reason is not None, is_cut=delta.finish_reason == "length"
            )
            message = self._message(delta.index, parts) or {"content": ""}
            choice["finish_reason"] = self._chat.finish_reason(delta.finish_reason, self._num_calls[delta.index])
        if self.is_streamed:
            choice["delta"] = message
        else:
            choice["message"] = {"role": "assistant", "content": None, **message}

    def _message(self, index: int, parts: list[AnswerPart]) -> Json:
        message: Json = {}
        texts = []
        calls: list[Json] = []
        for kind, text in parts:
            if kind == "text":
                texts.append(text)
            elif kind == "reasoning":
                if self._include_reasoning:
                    message["reasoning"] = message.get("reasoning", "") + text
                    message["reasoning_content"] = message["reasoning"]
            elif kind == "call":
                calls.append(self._new_call(index, text))
            else:
                call_type = self._call_types[index]
                if not calls:  # it began in an earlier chunk. The client joins what is repeated, so only this is sent.
                    calls.append({"index": self._num_calls[index] - 1, call_type: {}})
                calls[-1][call_type][_ARGUMENTS_KEYS[call_type]] = text
        if texts:
            message["content"] = "".join(texts)
        if calls:
            message["tool_calls"] = calls
        return message

    def _new_call(self, index: int, name: str) -> Json:
        call_id = self._chat.syntax.dialect.new_call_id("call_")
        call_type = "custom" if name in self._chat.syntax.custom_tools else "function"
        self._call_types[index] = call_type
        call: Json = {"id": call_id, "type": call_type, call_type: {"name": name, _ARGUMENTS_KEYS[call_type]: ""}}
        if self.is_streamed:
            call["index"] = self._num_calls[index]
        self._num_calls[index] += 1
        return call

    def _logprobs(self, delta: Delta) -> ChatLogprobs:
        return {"content": [self._token_logprob(token) for token in delta.tokens]}

    def _token_logprob(self, token: Token) -> TokenLogprob:
        assert token.score is not None
        chosen = self._top_logprob(token.id, token.score.logprob)
        if not token.shown:  # the joined bytes spell the content, which an end token is no part of
            chosen["bytes"] = []
        alternatives = [self._top_logprob(token_id, logprob) for token_id, logprob in token.score.alternatives]
        return {**chosen, "top_logprobs": alternatives}

    def _top_logprob(self, token_id: int, logprob: float) -> TopLogprob:
        return {"token": self._token_text(token_id), "logprob": logprob, "bytes": list(self._token_bytes(token_id))}
