"""Anthropic's /v1/messages, as a translation to and from a chat."""

# ruff: noqa: RUF012 (Pydantic copies defaults)

from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import Field

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.body import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ChatBody,
    Json,
    Many,
    ModelBody,
    TextPart,
    join_text,
)
from nybble_server.api.protocols.content_blocks import ContentBlock, ContentBlocksReply

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[TextPart] = ""
    is_error: bool = False


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[TextPart | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def as_chat(self) -> list[Json]:
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results: list[Json] = []
        turn: Json = {}
        for block in self.content:
            match block:
                case TextPart():
                    turn.setdefault("content", []).append(block)
                case _Thinking():
                    turn["reasoning"] = turn.get("reasoning", "") + block.thinking
                case _ToolUse():
                    call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                    turn.setdefault("tool_calls", []).append(call)
                case _ToolResult():
                    text = "Error: " * block.is_error + join_text(block.content)
                    results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
        return [*results, {"role": self.role, **turn}] if turn or not results else results


class _Tool(Body):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's side
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | Json:
        return {"function": {"name": self.name}} if self.type == "tool" else self.type.replace("any", "required")


class _ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class _OutputOptions(Body):
    format: Json | None = None
    effort: str | None = None


class CountBody(ModelBody):
    messages: Annotated[Many[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Many[TextPart] = ""
    tools: Annotated[Many[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        self.refuse(dict.fromkeys(("mcp_servers", "container", "output_format"), ()))
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages += [turn for message in self.messages for turn in message.as_chat()]
        output = self.output_config or _OutputOptions()
        is_single = self.tool_choice and self.tool_choice.disable_parallel_tool_use
        chat = ChatBody.translated(
            self,
            messages=messages,
            # A last turn of the assistant's is the beginning of its answer.
            continue_final_message=self.messages[-1].role == "assistant" or None,
            tools=[{"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in self.tools],
            tool_choice=self.tool_choice and self.tool_choice.as_chat(),
            parallel_tool_calls=None if is_single is None else not is_single,
            response_format=output.format and {"type": output.format.get("type"), "json_schema": output.format},
            reasoning_effort=output.effort,
            **fields,
        )
        if self.thinking:
            chat.chat_template_kwargs.setdefault("enable_thinking", self.thinking.type != "disabled")
        return chat


class MessagesBody(CountBody):
    max_tokens: int
    stream: bool = False
    stop_sequences: Many[str] | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        return super().as_chat(max_tokens=self.max_tokens, stream=self.stream, stop=self.stop_sequences, **fields)


_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(ContentBlocksReply):
    call_id_prefix = "toolu_"

    def opening(self) -> bytes:
        return self._encode([{"type": "message_start", "message": self._result()}])

    def closing(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._encode([delta, {"type": "message_stop"}])

    def failing(self, error: ApiError) -> bytes:
        return self._encode([error_body(error)])

    def _open(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grow(self, block: ContentBlock, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _close(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ending(self) -> Json:
        last = self._last
        if last.finish_reason != "stop":
            return {"stop_reason": last.finish_reason and "max_tokens", "stop_sequence": None}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        has_call = any(block.kind == "call" for block in self._blocks)
        return {"stop_reason": "tool_use" if has_call else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        return {"input_tokens": self.num_prompt_tokens, "output_tokens": self._num_generated}

    def _result(self) -> Json:
        return {
            "id": f"msg_{self._context.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model_name,
            "content": [_content(block) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)  # as the SDK reads a cut stream
    except ValueError:
        arguments = None
    given = arguments if isinstance(arguments, dict) else {"INVALID_JSON": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}
