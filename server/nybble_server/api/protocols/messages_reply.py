"""The reply of /v1/messages."""

import base64
from typing import Literal

import pydantic_core
from typing_extensions import TypedDict

from nybble_server.api.errors import CONTEXT_OVERFLOW, ApiError
from nybble_server.api.protocols.chat import ChatBody
from nybble_server.api.protocols.content_blocks import ContentBlock, ContentBlocksReply, Event
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.conversation import INVALID_ARGUMENTS, Json

_SIGNATURE_PREFIX = "nybble:"
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(TypedDict):
    """What went wrong."""

    type: str
    message: str


class AnthropicErrorReply(TypedDict):
    """An error in Anthropic's shape."""

    type: Literal["error"]
    error: AnthropicErrorDetail


class TextBlock(TypedDict):
    """Text of the answer."""

    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    """The model's reasoning. If its display is `omitted`, it is in the signature instead, which is otherwise empty."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    """A call. Arguments that are not a JSON object come as `{"INVALID_JSON": text}`."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


AnthropicBlock = TextBlock | ThinkingBlock | ToolUseBlock


class AnthropicUsage(TypedDict):
    """A request's token counts. `input_tokens` is the whole prompt, cached or not."""

    input_tokens: int
    output_tokens: int


class MessageEnding(TypedDict):
    """Why the answer ended. Both are null until it has."""

    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class AnthropicMessage(MessageEnding):
    """The assistant's turn."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[AnthropicBlock]
    usage: AnthropicUsage


class MessageStartEvent(TypedDict):
    """The first event, with an empty message."""

    type: Literal["message_start"]
    message: AnthropicMessage


class ContentBlockStartEvent(TypedDict):
    """An empty content block."""

    type: Literal["content_block_start"]
    index: int
    content_block: AnthropicBlock


class TextDelta(TypedDict):
    """More text."""

    type: Literal["text_delta"]
    text: str


class ThinkingDelta(TypedDict):
    """More reasoning."""

    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    """The signature of reasoning whose display is `omitted`."""

    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(TypedDict):
    """More of a call's arguments."""

    type: Literal["input_json_delta"]
    partial_json: str


class ContentBlockDeltaEvent(TypedDict):
    """More of the content block at `index`."""

    type: Literal["content_block_delta"]
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class ContentBlockStopEvent(TypedDict):
    """The end of the content block at `index`."""

    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(TypedDict):
    """How the answer ended."""

    type: Literal["message_delta"]
    delta: MessageEnding
    usage: AnthropicUsage


class MessageStopEvent(TypedDict):
    """The last event."""

    type: Literal["message_stop"]


def error_body(error: ApiError) -> AnthropicErrorReply:
    """An error as Anthropic's clients expect it."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if error.code == CONTEXT_OVERFLOW:  # this shape has no code, and clients look for "prompt is too long" at the start
        message = message.removeprefix("The ")
    return {"type": "error", "error": {"type": kind, "message": message}}


def reasoning_in(signature: str) -> str:
    """The reasoning that one of our signatures holds. That of another server holds none."""
    if not signature.startswith(_SIGNATURE_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    except ValueError:
        return ""


class MessagesReply(ContentBlocksReply):
    """Writes an `AnthropicMessage`, or its events."""

    event_schema = (
        MessageStartEvent
        | ContentBlockStartEvent
        | ContentBlockDeltaEvent
        | ContentBlockStopEvent
        | MessageDeltaEvent
        | MessageStopEvent
        | AnthropicErrorReply
    )
    call_id_prefix = "toolu_"

    def __init__(self, context: RequestContext, body: ChatBody, chat: PreparedChat, *, shows_thinking: bool) -> None:
        super().__init__(context, body, chat)
        self._shows_thinking = shows_thinking

    def opening(self) -> bytes:
        return self._encode([MessageStartEvent(type="message_start", message=self._result())])

    def closing(self) -> bytes:
        ending = MessageDeltaEvent(type="message_delta", delta=self._ending(), usage=self._usage())
        return self._encode([ending, MessageStopEvent(type="message_stop")])

    def failing(self, error: ApiError) -> bytes:
        return self._encode([error_body(error)])

    def _open(self, block: ContentBlock) -> list[Event]:
        empty = _content(block, shows_thinking=True)
        return [ContentBlockStartEvent(type="content_block_start", index=block.index, content_block=empty)]

    def _grow(self, block: ContentBlock, text: str) -> list[Event]:
        delta: TextDelta | ThinkingDelta | InputJsonDelta
        if block.kind == "text":
            delta = {"type": "text_delta", "text": text}
        elif block.kind == "reasoning":
            if not self._shows_thinking:
                return []
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "input_json_delta", "partial_json": text}
        return [ContentBlockDeltaEvent(type="content_block_delta", index=block.index, delta=delta)]

    def _close(self, block: ContentBlock) -> list[Event]:
        events: list[Event] = []
        if block.kind == "reasoning" and not self._shows_thinking:
            delta = SignatureDelta(type="signature_delta", signature=_signature(block.text))
            events.append(ContentBlockDeltaEvent(type="content_block_delta", index=block.index, delta=delta))
        return [*events, ContentBlockStopEvent(type="content_block_stop", index=block.index)]

    def _result(self) -> AnthropicMessage:
        return {
            "id": f"msg_{self._context.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model_name,
            "content": [_content(block, shows_thinking=self._shows_thinking) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> MessageEnding:
        last = self._last_delta
        if last.finish_reason is None:
            return {"stop_reason": None, "stop_sequence": None}
        if last.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        has_call = any(block.kind == "call" for block in self._blocks)
        return {"stop_reason": "tool_use" if has_call else "end_turn", "stop_sequence": None}

    def _usage(self) -> AnthropicUsage:
        return {"input_tokens": self.num_prompt_tokens, "output_tokens": self._num_generated}


def _signature(reasoning: str) -> str:
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _content(block: ContentBlock, *, shows_thinking: bool) -> AnthropicBlock:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning" and not shows_thinking:
        return {"type": "thinking", "thinking": "", "signature": _signature(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _decode_arguments(block.text)}


def _decode_arguments(text: str) -> Json:
    try:
        arguments = pydantic_core.from_json(text or "{}", allow_partial=True)  # as the SDK reads a cut stream
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {INVALID_ARGUMENTS: text}
