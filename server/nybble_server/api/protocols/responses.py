"""OpenAI's /v1/responses, without stored state: the request, its translation into a chat, and the route."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

import fastapi
from pydantic import Discriminator, Field, SkipValidation, Tag

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many, ModelBody, join_text
from nybble_server.api.protocols.chat import ChatBody, Function, as_response_format
from nybble_server.api.protocols.generation import ranged
from nybble_server.api.protocols.responses_reply import ResponseObject, ResponsesReply
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json

_EXAMPLE = {"input": "Hello", "max_output_tokens": 64}
_NEED_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "metadata",
}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["OpenAI"], responses=error_responses())


class InputText(Body):
    """A part of an item's content. The parts are joined with newlines."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class InputMessage(Body):
    """A turn's text."""

    type: SkipValidation[Literal["message"]] = "message"  # `_item_type` has read it
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[InputText]


class InputReasoning(Body):
    """The assistant's earlier reasoning."""

    type: Literal["reasoning"]
    content: Many[InputText] = []


class InputCall(Body):
    """A call that the assistant made earlier."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class InputCallOutput(Body):
    """The result of an earlier call."""

    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[InputText]


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or "message")


_InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCallOutput, Tag("function_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="item",
        custom_error_message="Each item should be a message, reasoning, function_call or function_call_output",
    ),
]


class FunctionTool(Function):
    """A function that the model may call, or as `tool_choice` the one to call."""

    type: Literal["function"]


class TextConfig(Body):
    """The answer's format."""

    format: Json = Field({"type": "text"}, description="`text`, `json_object`, or `json_schema` with a `schema`.")


class ReasoningConfig(Body):
    """The effort that goes to the template. `none` switches its `enable_thinking` off."""

    effort: str | None = None


class ResponsesBody(ModelBody):
    """A request for the assistant's next turn. It also takes a chat's sampling fields, such as `seed`."""

    input: str | Annotated[Many[_InputItem], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = ranged(None, 0, 2, "0 is greedy.")
    top_p: float | None = ranged(None, 0, 1, "1 is off.")
    tools: Annotated[Many[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: Json = {}

    def as_chat(self) -> ChatBody:
        """The chat that this request stands for."""
        for name in _NEED_STORED_STATE:
            if self.extras.get(name):
                raise RequestError(f"{name} needs stored state, and this server keeps none.", "Send all input.", name)
        self.refuse({"top_logprobs": (), "truncation": ("disabled",), "include": (["reasoning.encrypted_content"],)})
        return ChatBody.translated(
            self,
            messages=self._messages(),
            stream=self.stream,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            tools=[{"function": tool} for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else {"function": self.tool_choice},
            parallel_tool_calls=self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None,
            response_format=as_response_format(self.text.format) if self.text else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            match item:
                case InputReasoning():
                    turn = _assistant_turn(messages, unless_it_has={"reasoning", "content", "tool_calls"})
                    turn["reasoning"] = join_text(item.content)
                case InputMessage(role="assistant"):
                    turn = _assistant_turn(messages, unless_it_has={"content"})
                    turn["content"] = join_text(item.content)
                case InputMessage():
                    messages.append({"role": item.role, "content": join_text(item.content)})
                case InputCall():
                    turn = _assistant_turn(messages, unless_it_has=set())
                    call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    turn.setdefault("tool_calls", []).append(call)
                case InputCallOutput():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": join_text(item.output)})
        return messages


def _assistant_turn(messages: list[Json], *, unless_it_has: set[str]) -> Json:
    """The assistant's last turn, or a new one. A turn's reasoning, text and calls come as items, in that order."""
    is_assistants = bool(messages) and messages[-1]["role"] == "assistant"
    if not is_assistants or unless_it_has & messages[-1].keys():
        messages.append({"role": "assistant"})
    return messages[-1]


@router.post("/v1/responses", response_model=ResponseObject)
def create_response(
    body: Annotated[ResponsesBody, fastapi.Body(examples=[_EXAMPLE])], context: Context
) -> ResponsesReply:
    """Answer a conversation, with text, reasoning or function calls. Nothing is stored."""
    chat_body = body.as_chat()
    chat = chat_body.prepare(context.chat)
    return ResponsesReply(context, chat_body, chat, echoed=body.model_dump(include=_ECHOED_FIELDS))
