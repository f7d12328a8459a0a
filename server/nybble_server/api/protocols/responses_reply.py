"""The reply of /v1/responses."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from nybble_server.api.errors import ApiError, ErrorDetail
from nybble_server.api.protocols.chat import ChatBody
from nybble_server.api.protocols.content_blocks import ContentBlock, ContentBlocksReply, Event
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.conversation import Json

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENT_STEMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class OutputText(TypedDict):
    """Text of the answer. It has no annotations."""

    type: Literal["output_text"]
    text: str
    annotations: list[Json]


class ReasoningText(TypedDict):
    """Text of the reasoning."""

    type: Literal["reasoning_text"]
    text: str


class OutputItemFields(TypedDict):
    """The fields of every item of the output."""

    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(OutputItemFields):
    """A stretch of the answer's text."""

    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(OutputItemFields):
    """The model's reasoning. It has no summary."""

    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class OutputCall(OutputItemFields):
    """A call. Its arguments are JSON text, as the model wrote it."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: str


class OutputCustomCall(OutputItemFields):
    """A call of a custom tool, whose input is plain text."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


OutputItem = OutputMessage | OutputReasoning | OutputCall | OutputCustomCall


class InputTokensDetails(TypedDict):
    """How much of the prompt came from the prefix cache."""

    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    """How much of the output was reasoning."""

    reasoning_tokens: int


class ResponseUsage(TypedDict):
    """A request's token counts."""

    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(TypedDict):
    """Why a streamed response failed."""

    code: Literal["server_error"]
    message: str


class IncompleteDetails(TypedDict):
    """Why a response was cut short."""

    reason: Literal["max_output_tokens"]


class ResponseObject(TypedDict):
    """A response. The fields from `instructions` on repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputItem]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None
    previous_response_id: None
    store: Literal[False]
    instructions: str | None
    max_output_tokens: int | None
    tools: list[Json]
    tool_choice: Literal["none", "auto", "required"] | Json
    parallel_tool_calls: bool
    text: Json | None
    reasoning: Json | None
    metadata: Json
    truncation: Literal["auto", "disabled"]
    temperature: float
    top_p: float


class ResponseStatusEvent(TypedDict):
    """The whole response, at its start and at its end."""

    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ResponseObject
    sequence_number: int


class OutputItemEvent(TypedDict):
    """An item of the output, empty or whole."""

    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem
    sequence_number: int


class ItemEventFields(TypedDict):
    """The fields of every event about what is inside an item."""

    item_id: str
    output_index: int
    sequence_number: int


class ContentPartEvent(ItemEventFields):
    """An item's one part, empty or whole."""

    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class TextDeltaEvent(ItemEventFields):
    """More text or more reasoning. `logprobs` is empty."""

    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    content_index: int
    delta: str
    logprobs: NotRequired[list[Json]]


class TextDoneEvent(ItemEventFields):
    """An item's whole text or reasoning. `logprobs` is empty."""

    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    content_index: int
    text: str
    logprobs: NotRequired[list[Json]]


class ArgumentsDeltaEvent(ItemEventFields):
    """More of a call's arguments, or of a custom tool's input."""

    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class ArgumentsDoneEvent(ItemEventFields):
    """A call's whole arguments."""

    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class CustomInputDoneEvent(ItemEventFields):
    """A custom tool's whole input."""

    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ResponseErrorEvent(ResponseFailure):
    """The last event of a stream that has failed."""

    type: Literal["error"]
    param: None
    error: ErrorDetail
    sequence_number: int


class ResponsesReply(ContentBlocksReply):
    """Writes a `ResponseObject`, or its events. Each content block is an item of the output."""

    event_schema = (
        ResponseStatusEvent
        | OutputItemEvent
        | ContentPartEvent
        | TextDeltaEvent
        | TextDoneEvent
        | ArgumentsDeltaEvent
        | ArgumentsDoneEvent
        | CustomInputDoneEvent
        | ResponseErrorEvent
    )
    call_id_prefix = "call_"

    def __init__(
        self,
        context: RequestContext,
        body: ChatBody,
        chat: PreparedChat,
        *,
        echoed: Json,
        namespaced: Mapping[str, Json],
    ) -> None:
        """`namespaced` holds the `namespace` and `name` of such tools, by the name that the model knows."""
        super().__init__(context, body, chat)
        self._namespaced = namespaced
        self._custom_tools = chat.syntax.custom_tools
        self._sequence_numbers = itertools.count()
        params = chat.choices[0].request.params
        self._in_progress: Json = {
            "id": f"resp_{context.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "previous_response_id": None,
            **echoed,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
        }

    def opening(self) -> bytes:
        created = {"type": "response.created", "response": self._in_progress}
        in_progress = {"type": "response.in_progress", "response": self._in_progress}
        return self._encode([created, in_progress])

    def closing(self) -> bytes:
        result = self._result()
        return self._encode([{"type": f"response.{result['status']}", "response": result}])

    def failing(self, error: ApiError) -> bytes:
        failure: ResponseFailure = {"code": "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": self._in_progress | {"status": "failed", "error": failure}}
        # The SDK raises only for an event with an "error" key.
        return self._encode([failed, {"type": "error", **failure, "param": None, **error.body}])

    def _encode(self, events: Sequence[Event]) -> bytes:
        return super()._encode([{**event, "sequence_number": next(self._sequence_numbers)} for event in events])

    def _open(self, block: ContentBlock) -> list[Event]:
        item: Json = {**self._item(block), "status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        part = item["content"].pop()  # the item comes without it
        return [added, self._item_event(block, "content_part.added", part=part)]

    def _grow(self, block: ContentBlock, text: str) -> list[Event]:
        return [self._item_event(block, f"{self._event_stem(block)}.delta", delta=text)]

    def _close(self, block: ContentBlock) -> list[Event]:
        item = self._item(block)
        done = f"{self._event_stem(block)}.done"
        events: list[Event] = []
        if item["type"] == "function_call":
            events.append(self._item_event(block, done, name=item["name"], arguments=block.text))
        elif item["type"] == "custom_tool_call":
            events.append(self._item_event(block, done, input=block.text))
        else:
            events.append(self._item_event(block, done, text=block.text))
            events.append(self._item_event(block, "content_part.done", part=item["content"][0]))
        events.append({"type": "response.output_item.done", "output_index": block.index, "item": item})
        return events

    def _result(self) -> Json:
        is_cut = self._last_delta.finish_reason == "length"
        usage: ResponseUsage = {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._num_generated,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self.num_prompt_tokens + self._num_generated,
        }
        return self._in_progress | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": usage,
        }

    def _item_event(self, block: ContentBlock, kind: str, **fields: Any) -> Event:
        event = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith("output_text"):
            event["logprobs"] = []
        return event

    def _event_stem(self, block: ContentBlock) -> str:
        return "custom_tool_call_input" if block.name in self._custom_tools else _EVENT_STEMS[block.kind]

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._context.request_id}_{block.index}"

    def _item(self, block: ContentBlock) -> OutputItem:
        is_cut = self._last_delta.finish_reason == "length" and block is self._blocks[-1]
        fields: OutputItemFields = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return self._call_item(block, fields)
        if block.kind == "reasoning":
            reasoning = ReasoningText(type="reasoning_text", text=block.text)
            return OutputReasoning(**fields, type="reasoning", summary=[], content=[reasoning])
        text = OutputText(type="output_text", text=block.text, annotations=[])
        return OutputMessage(**fields, type="message", role="assistant", content=[text])

    def _call_item(self, block: ContentBlock, fields: OutputItemFields) -> OutputItem:
        call = {**fields, "call_id": block.call_id, "name": block.name, **self._namespaced.get(block.name, {})}
        if block.name in self._custom_tools:
            call |= {"type": "custom_tool_call", "input": block.text}
        else:
            call |= {"type": "function_call", "arguments": block.text}
        return cast(OutputItem, call)
