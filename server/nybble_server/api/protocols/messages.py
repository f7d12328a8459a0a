"""Anthropic's /v1/messages: the request, its translation into a chat, and the routes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many, ModelBody, TextPart, join_text
from nybble_server.api.protocols.chat import ChatBody, as_response_format
from nybble_server.api.protocols.messages_reply import AnthropicErrorReply, AnthropicMessage, MessagesReply
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.api.protocols.tokenizer import encode_chat
from nybble_server.text.conversation import Json

_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["Anthropic"], responses=error_responses(AnthropicErrorReply))


class ThinkingParam(Body):
    """The assistant's earlier reasoning."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseParam(Body):
    """A call that the assistant made earlier."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultParam(Body):
    """The result of an earlier call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[TextPart] = ""
    is_error: bool = False

    def as_chat(self) -> Json:
        """The chat message that holds this result."""
        text = join_text(self.content)
        if self.is_error:
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


_ContentParam = Annotated[TextPart | ThinkingParam | ToolUseParam | ToolResultParam, Field(discriminator="type")]


class MessageParam(Body):
    """One turn. If the last is the assistant's, it is the beginning of the answer."""

    role: Literal["user", "assistant", "system"]
    content: str | Many[_ContentParam]

    def as_chat(self) -> list[Json]:
        """The chat messages of this turn: one for each tool result, and then one for the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results: list[Json] = []
        rest: Json = {}
        for block in self.content:
            match block:
                case TextPart():
                    rest.setdefault("content", []).append(block)
                case ThinkingParam():
                    rest["reasoning"] = rest.get("reasoning", "") + block.thinking
                case ToolUseParam():
                    call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                    rest.setdefault("tool_calls", []).append(call)
                case ToolResultParam():
                    results.append(block.as_chat())
        if results and not rest:
            return results
        return [*results, {"role": self.role, **rest}]


class ToolParam(Body):
    """A function that the model may call."""

    type: Literal["custom"] = "custom"  # the others run on Anthropic's side
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoiceParam(Body):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def chat_fields(self) -> Json:
        """The fields of a chat that mean the same."""
        fields: Json = {"tool_choice": self.type}
        if self.type == "any":
            fields["tool_choice"] = "required"
        elif self.type == "tool":
            fields["tool_choice"] = {"function": {"name": self.name}}
        if self.disable_parallel_tool_use is not None:
            fields["parallel_tool_calls"] = not self.disable_parallel_tool_use
        return fields


class ThinkingConfig(Body):
    """Sets the template's `enable_thinking`. Only `max_tokens` bounds the reasoning."""

    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Body):
    """The answer's format, and the effort that goes to the template."""

    format: Json | None = Field(None, description='`{"type": "json_schema", "schema": ...}`')
    effort: str | None = None

    def chat_fields(self) -> Json:
        """The fields of a chat that mean the same."""
        return {"response_format": as_response_format(self.format), "reasoning_effort": self.effort}


class CountTokensBody(ModelBody):
    """The fields that decide a message's prompt."""

    messages: Annotated[Many[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Many[TextPart] = ""
    tools: Annotated[Many[ToolParam], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        """The chat that this request stands for, with these further fields."""
        self.refuse({"mcp_servers": (), "container": (), "output_format": ()})
        messages: list[Json] = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for message in self.messages:
            messages += message.as_chat()
        if self.messages[-1].role == "assistant":
            fields["continue_final_message"] = True
        if self.tool_choice:
            fields |= self.tool_choice.chat_fields()
        if self.output_config:
            fields |= self.output_config.chat_fields()
        tools = [{"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in self.tools]
        chat = ChatBody.translated(self, messages=messages, tools=tools, **fields)
        if self.thinking:
            chat.chat_template_kwargs.setdefault("enable_thinking", self.thinking.type != "disabled")
        return chat


class MessagesBody(CountTokensBody):
    """A request for the assistant's next turn. It also takes a chat's sampling fields, such as `temperature`."""

    max_tokens: int
    stream: bool = False
    stop_sequences: Many[str] | None = None


class TokenCount(TypedDict):
    """The length of a prompt."""

    input_tokens: int


@router.post("/v1/messages", response_model=AnthropicMessage)
def create_message(
    body: Annotated[MessagesBody, fastapi.Body(examples=[_HELLO | {"max_tokens": 64}])], context: Context
) -> MessagesReply:
    """Answer a conversation, with text, thinking or tool use."""
    chat_body = body.as_chat(max_tokens=body.max_tokens, stream=body.stream, stop=body.stop_sequences)
    return MessagesReply(context, chat_body, chat_body.prepare(context.chat))


@router.post("/v1/messages/count_tokens")
def count_tokens(body: Annotated[CountTokensBody, fastapi.Body(examples=[_HELLO])], context: Context) -> TokenCount:
    """Count the tokens of a conversation's prompt."""
    return {"input_tokens": len(encode_chat(context.chat, body.as_chat()))}
