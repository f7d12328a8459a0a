"""OpenAI's /v1/responses, without stored state: the request, its translation into a chat, and the route."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from dataclasses import replace
from typing import Annotated, Literal

import fastapi
from pydantic import Field

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many, ModelBody
from nybble_server.api.protocols.chat import ChatBody, as_response_format, log_hosted_tools
from nybble_server.api.protocols.generation import ranged
from nybble_server.api.protocols.responses_items import InputItem, InputTools, ToolParam, as_messages
from nybble_server.api.protocols.responses_reply import ResponseObject, ResponsesReply
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Conversation, Json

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
    "truncation",
}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["OpenAI"], responses=error_responses())


class AllowedToolsParam(Body):
    """The tools that may be called, or of which one must be. The others stay in the prompt, and so in its cache."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Many[ToolParam], Field(max_length=MAX_TOOLS)]


class TextConfig(Body):
    """The answer's format."""

    format: Json = Field({"type": "text"}, description="`text`, `json_object`, or `json_schema` with a `schema`.")
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Body):
    """The effort that goes to the template. `none` switches reasoning off."""

    effort: str | None = None


class _TruncatingChat(ChatBody):
    def conversation(self) -> Conversation:
        return replace(super().conversation(), drops_oldest_turns=True)


class ResponsesBody(ModelBody):
    """A request for the assistant's next turn. It also takes a chat's sampling fields, such as `seed`."""

    input: str | Annotated[Many[InputItem], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = ranged(None, 0, 2, "0 is greedy.")
    top_p: float | None = ranged(None, 0, 1, "1 is off.")
    tools: Annotated[Many[ToolParam], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | AllowedToolsParam | ToolParam = Field(
        "auto", union_mode="left_to_right"
    )
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: Json = {}
    truncation: Literal["auto", "disabled"] = Field("disabled", description="`auto` drops the oldest turns to fit.")
    include: Many[str] = Field([], description="The reasoning always comes, and there are no log-probabilities.")

    def as_chat(self) -> ChatBody:
        """The chat that this request stands for."""
        for name in _NEED_STORED_STATE:
            if self.extras.get(name):
                raise RequestError(f"{name} needs stored state, and this server keeps none.", "Send all input.", name)
        self.refuse({"context_management": ()})
        if "message.output_text.logprobs" in self.include:
            raise RequestError("A response has no log-probabilities.", "Use /v1/chat/completions.", "include")
        tools = self.all_tools()
        log_hosted_tools([tool.type for tool in tools if tool.is_hosted])
        chat_class = _TruncatingChat if self.truncation == "auto" else ChatBody
        return chat_class.translated(
            self,
            messages=self._messages(),
            stream=self.stream,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            tools=[tool.as_chat() for tool in tools if not tool.is_hosted],
            tool_choice=self._tool_choice(tools),
            parallel_tool_calls=self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None,
            response_format=as_response_format(self.text.format) if self.text else None,
            verbosity=self.text.verbosity if self.text else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def all_tools(self) -> list[ToolParam]:
        """The request's tools and those that its items add, with each namespace opened."""
        tools = [member for tool in self.tools for member in tool.members()]
        names = {tool.full_name for tool in tools}
        offers = [item for item in self.input if isinstance(item, InputTools)] if isinstance(self.input, list) else []
        added = {member.full_name: member for item in offers for tool in item.tools for member in tool.members()}
        return tools + [tool for name, tool in added.items() if name not in names]

    def _tool_choice(self, tools: list[ToolParam]) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if isinstance(choice, AllowedToolsParam):
            named = {tool.full_name: tool for tool in choice.tools if tool.type in ("function", "custom")}
            namespaces = {tool.name for tool in choice.tools if tool.type == "namespace"}
            names = [*named, *(tool.full_name for tool in tools if tool.namespace in namespaces)]
            allowed = [{"function": {"name": name}} for name in names]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
        if choice.type not in ("function", "custom"):
            cause = f"tool_choice asks for {choice.type[:100]!r}, which this server cannot run."
            raise RequestError(cause, "Name a function or a custom tool, or give allowed_tools a mode.", "tool_choice")
        return {"function": {"name": choice.full_name}}

    def _messages(self) -> list[Json]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, {"role": "user", "content": self.input}]
        return system + as_messages(self.input)


@router.post("/v1/responses", response_model=ResponseObject)
def create_response(
    body: Annotated[ResponsesBody, fastapi.Body(examples=[_EXAMPLE])], context: Context
) -> ResponsesReply:
    """Answer a conversation, with text, reasoning or function calls. Nothing is stored."""
    chat_body = body.as_chat()
    chat = chat_body.prepare(context.chat)
    namespaced = {
        tool.full_name: {"namespace": tool.namespace, "name": tool.name} for tool in body.all_tools() if tool.namespace
    }
    echoed = body.model_dump(include=_ECHOED_FIELDS)
    echoed |= body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)  # each type has its own fields
    return ResponsesReply(context, chat_body, chat, echoed=echoed, namespaced=namespaced)
