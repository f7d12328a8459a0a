"""OpenAI's /v1/responses, without stored state, as a translation to and from a chat."""

# ruff: noqa: RUF012 (Pydantic copies defaults)

import itertools
import time
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from nybble_server.api.errors import ApiError
from nybble_server.api.protocols.body import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ChatBody,
    Function,
    Json,
    Many,
    ModelBody,
    join_text,
)
from nybble_server.api.protocols.content_blocks import ContentBlock, ContentBlocksReply
from nybble_server.api.protocols.reply import RequestContext
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.chat_processor import PreparedChat


class _Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[_Text]


class _Reasoning(Body):
    content: Many[_Text] = []


class _Call(Body):
    call_id: str
    name: str
    arguments: str = ""


class _CallOutput(Body):
    call_id: str
    output: str | Many[_Text]


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="Each item should be a message, reasoning, function_call or function_call_output",
    ),
]


class _Tool(Function):
    type: Literal["function"]


class _TextOptions(Body):
    format: Json = {"type": "text"}


class _ReasoningOptions(Body):
    effort: str | None = None


class ResponsesBody(ModelBody):
    input: str | Annotated[Many[_Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[Many[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    metadata: Json = {}

    def as_chat(self) -> ChatBody:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if (self.model_extra or {}).get(name):
                raise RequestError(f"{name} needs stored state, and this server keeps none.", "Send all input.", name)
        self.refuse({"top_logprobs": (), "truncation": ("disabled",), "include": (["reasoning.encrypted_content"],)})
        wanted = self.text and self.text.format
        choice = self.tool_choice
        return ChatBody.translated(
            self,
            messages=self._messages(),
            stream=self.stream,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            tools=[{"function": tool} for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"function": choice},
            parallel_tool_calls=self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None,
            response_format=wanted and {"type": wanted.get("type"), "json_schema": wanted},
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant(*unless_it_has: str) -> Json:
            """One turn's reasoning, text and calls come as items of their own, in that order."""
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & set(unless_it_has):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case _Reasoning():
                    assistant("reasoning", "content", "tool_calls")["reasoning"] = join_text(item.content)
                case _Message(role="assistant"):
                    assistant("content")["content"] = join_text(item.content)
                case _Message():
                    messages.append({"role": item.role, "content": join_text(item.content)})
                case _Call():
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    assistant().setdefault("tool_calls", []).append(call)
                case _CallOutput():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": join_text(item.output)})
        return messages


_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponsesReply(ContentBlocksReply):
    call_id_prefix = "call_"

    def __init__(self, context: RequestContext, chat: PreparedChat, body: ResponsesBody) -> None:
        super().__init__(context, chat)
        self._numbers = itertools.count()
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "metadata"}
        params = chat.choices[0].request.params
        self._envelope: Json = {
            "id": f"resp_{context.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **body.model_dump(include={*echoed, "text", "reasoning"}),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
        }

    def opening(self) -> bytes:
        return self._encode([{"type": f"response.{s}", "response": self._envelope} for s in ("created", "in_progress")])

    def closing(self) -> bytes:
        result = self._result()
        return self._encode([{"type": f"response.{result['status']}", "response": result}])

    def failing(self, error: ApiError) -> bytes:
        fault = {"code": "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": self._envelope | {"status": "failed", "error": fault}}
        # The SDK raises only for an event with an "error" key.
        return self._encode([failed, {"type": "error", **fault, "param": None, **error.body}])

    def _encode(self, events: list[Json]) -> bytes:
        return super()._encode([event | {"sequence_number": next(self._numbers)} for event in events])

    def _open(self, block: ContentBlock) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"}
        events: list[Json] = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=item["content"].pop()))
        return events

    def _grow(self, block: ContentBlock, text: str) -> Json:
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text)

    def _close(self, block: ContentBlock) -> list[Json]:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            events = [self._about(block, done, name=block.name, arguments=block.text)]
        else:
            part = item["content"][0]
            events = [self._about(block, done, text=block.text), self._about(block, "content_part.done", part=part)]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _about(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        event = {"type": f"response.{kind}", "item_id": self._id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        return event | {"logprobs": []} if kind.startswith("output_text") else event

    def _id(self, block: ContentBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._context.request_id}_{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        is_cut = self._last.finish_reason == "length" and block is self._blocks[-1]
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return {
                **item,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        part = {"type": _STREAMS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        return {**item, "type": "message", "role": "assistant", "content": [{**part, "annotations": []}]}

    def _result(self) -> Json:
        is_cut = self._last.finish_reason == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": self.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self._num_generated,
                "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
                "total_tokens": self.num_prompt_tokens + self._num_generated,
            },
        }
