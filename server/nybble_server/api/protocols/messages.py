"""Anthropic's /v1/messages: the request, its translation into a chat, and the routes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from dataclasses import replace
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field
from typing_extensions import TypedDict

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many, ModelBody, TextPart
from nybble_server.api.protocols.chat import ChatBody, as_response_format, log_hosted_tools
from nybble_server.api.protocols.messages_blocks import MessageParam, system_text
from nybble_server.api.protocols.messages_reply import AnthropicErrorReply, AnthropicMessage, MessagesReply
from nybble_server.api.protocols.messages_tools import ToolChoiceParam, ToolParam
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.api.protocols.tokenizer import encode_chat
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Conversation, Json

_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["Anthropic"], responses=error_responses(AnthropicErrorReply))


class ThinkingConfig(Body):
    """Whether the model reasons, and for how long. As at Anthropic, `between_tools` switches it off."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, description="The reasoning is ended after so many tokens.")
    display: str | None = Field(None, description="`omitted` moves the reasoning into its block's signature.")

    @property
    def is_on(self) -> bool:
        """Whether the model may reason."""
        return self.type in ("enabled", "adaptive")


class OutputConfig(Body):
    """The answer's format, and the effort that goes to the template."""

    format: Json | None = Field(None, description='`{"type": "json_schema", "schema": ...}`')
    effort: str | None = None


class ContextManagement(Body):
    """Edits to the history. Only those that clear old thinking are implemented."""

    edits: Annotated[Many[Json], Field(max_length=16)] = []

    def apply(self, messages: list[Json]) -> None:
        """Make the edits in a chat's messages."""
        for edit in self.edits:
            kind = str(edit.get("type"))
            if not kind.startswith("clear_thinking_"):
                cause = f"This server does not implement the edit {kind[:100]!r}."
                raise RequestError(cause, "Leave it out, and shorten the history yourself.", "context_management")
            match edit.get("keep") or {"value": 1}:
                case {"value": int(num_kept)}:
                    thinking = [message for message in reversed(messages) if message.get("reasoning")]
                    for message in thinking[num_kept:]:
                        del message["reasoning"]


class _JoiningChat(ChatBody):
    def conversation(self) -> Conversation:
        return replace(super().conversation(), joins_repeated_roles=True)


class CountTokensBody(ModelBody):
    """The fields that decide a message's prompt."""

    messages: Annotated[Many[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Many[TextPart] = ""
    tools: Annotated[Many[ToolParam], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = Field(None, description="The older place of `output_config.format`.")
    context_management: ContextManagement | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        """The chat that this request stands for, with these further fields."""
        self.refuse(dict.fromkeys(("mcp_servers", "container", "compaction", "thread", "resumption"), ()))
        if self.messages[-1].role == "assistant":
            fields["continue_final_message"] = True
        if self.tool_choice:
            fields |= self.tool_choice.chat_fields()
        config = self.output_config or OutputConfig(format=None)
        answer_format = config.format or self.output_format
        if answer_format:
            fields["response_format"] = as_response_format({"strict": True} | answer_format)
        if self.thinking:
            fields["thinking_token_budget"] = self.thinking.budget_tokens if self.thinking.is_on else 0
        chat = _JoiningChat.translated(
            self, messages=self._messages(), tools=self._tools(), reasoning_effort=config.effort, **fields
        )
        if self.thinking:
            chat.chat_template_kwargs.setdefault("enable_thinking", self.thinking.is_on)
        return chat

    def _messages(self) -> list[Json]:
        system = system_text(self.system)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += message.as_chat()
        if self.context_management:
            self.context_management.apply(messages)
        return messages

    def _tools(self) -> list[Json]:
        translated = [(tool, tool.as_chat()) for tool in self.tools]
        log_hosted_tools([tool.type for tool, function in translated if function is None])
        return [function for _, function in translated if function is not None]


class MessagesBody(CountTokensBody):
    """A request for the assistant's next turn. It also takes a chat's sampling fields, such as `temperature`."""

    max_tokens: int = Field(description="0 only puts the prompt in the prefix cache.")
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
    chat = chat_body.prepare(context.chat, may_only_prefill=True)
    shows_thinking = body.thinking is None or body.thinking.display != "omitted"
    return MessagesReply(context, chat_body, chat, shows_thinking=shows_thinking)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: Annotated[CountTokensBody, fastapi.Body(examples=[_HELLO])], context: Context) -> TokenCount:
    """Count the tokens of a conversation's prompt."""
    return {"input_tokens": len(encode_chat(context.chat, body.as_chat()))}
