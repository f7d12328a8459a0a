"""OpenAI's /v1/chat/completions: the request and the route. The other chat APIs are translated into this request."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import logging
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import Field

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many
from nybble_server.api.protocols.chat_reply import ChatCompletion, ChatReply
from nybble_server.api.protocols.generation import GenerationBody, ranged
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.engine.sampling_params import MAX_LOGPROBS, RequestError, check_between
from nybble_server.text.chat_processor import ChatProcessor, PreparedChat
from nybble_server.text.conversation import TOOL_NAME_PATTERN, Conversation, Json
from nybble_server.text.turns import add_to_system_message

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
_RESERVED_VARIABLES = {"messages", "tools", "chat_template"}
# A request to another chat API may carry a chat's fields too, but its reply has no place for what these ask for.
_NOT_PORTABLE: dict[str, tuple[object, ...]] = {
    "n": (1,),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"), ()),
}
_VERBOSITY_REQUESTS = {"low": "Keep your answers short.", "high": "Give detailed answers."}

log = logging.getLogger(__name__)

router = fastapi.APIRouter(route_class=JsonRoute, tags=["OpenAI"], responses=error_responses())


class CalledFunction(Body):
    """The function of an earlier call. Its arguments are a JSON object, or the text of one."""

    name: str
    arguments: Any = ""


class CalledCustomTool(Body):
    """The custom tool of an earlier call."""

    name: str
    input: str = ""


class ToolCall(Body):
    """A call that the assistant made earlier."""

    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class ContentPart(Body):
    """A part of a message's content. The parts are joined with newlines.

    One without text, such as an image, is refused in the user's last message and is a placeholder elsewhere.
    """

    type: str
    text: str | None = None
    refusal: str | None = None


class Message(Body):
    """One turn of a chat. Other fields, such as `reasoning`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[ContentPart] | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
    description: str = ""
    parameters: Json = Field({}, description="A JSON schema.")
    strict: bool = Field(False, description="Enforce the schema even if `tool_choice` is `auto`.")


class CustomTool(Body):
    """A tool whose input is plain text."""

    name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
    description: str = ""
    format: Json = Field({}, description="A regex is enforced. A Lark grammar is shown to the model.")


class Tool(Body):
    """A tool, or as `tool_choice` the one to call. The field that `type` names describes it."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None


class AllowedTools(Body):
    """The tools that may be called, or of which one must be. The others stay in the prompt, and so in its cache."""

    mode: Literal["auto", "required"]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)]


class AllowedToolsChoice(Body):
    """A `tool_choice` of some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ConversationBody(Body):
    """The fields that decide a chat's prompt."""

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | AllowedToolsChoice | Tool = "auto"
    documents: Many[Json] | None = None
    reasoning_effort: str | None = Field(None, description="`none` switches reasoning off.")
    verbosity: Literal["low", "medium", "high"] = Field("medium", description="The system message asks for it.")
    add_special_tokens: bool = False
    sanitize_control_tokens: bool | None = Field(None, description="Always so, and false is refused.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")

    def conversation(self) -> Conversation:
        """The fields as the text package takes them."""
        reserved = _RESERVED_VARIABLES & self.chat_template_kwargs.keys()
        if reserved:
            cause = f"chat_template_kwargs cannot set {min(reserved)}."
            raise RequestError(cause, "Leave it out.", "chat_template_kwargs")
        variables = dict(self.chat_template_kwargs)
        for name in ("add_generation_prompt", "continue_final_message", "documents", "sanitize_control_tokens"):
            if getattr(self, name) is not None:
                variables[name] = getattr(self, name)
        conversation = Conversation.from_openai(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            reasoning_effort=self.reasoning_effort,
            template_variables=variables,
        )
        if self.verbosity in _VERBOSITY_REQUESTS:
            messages = add_to_system_message(conversation.messages, _VERBOSITY_REQUESTS[self.verbosity])
            conversation = replace(conversation, messages=messages)
        return conversation


class ChatBody(GenerationBody, ConversationBody):
    """A request for the assistant's next turn."""

    max_completion_tokens: int | None = Field(None, description="Takes the place of `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = ranged(0, 0, MAX_LOGPROBS, "Alternatives for each token. Needs `logprobs`.")
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True
    thinking_token_budget: int | None = Field(None, ge=0, description="The reasoning is ended after so many tokens.")

    def conversation(self) -> Conversation:
        conversation = super().conversation()
        budget = conversation.reasoning_budget if self.thinking_token_budget is None else self.thinking_token_budget
        return replace(conversation, parallel_tool_calls=self.parallel_tool_calls, reasoning_budget=budget)

    @classmethod
    def translated(cls, source: Body, **fields: Any) -> Self:
        """The chat that another API's request stands for. `fields` are its translated ones; None means unset."""
        source.refuse(_NOT_PORTABLE)
        portable = {name: value for name, value in source.extras.items() if name != "stream_options"}
        given = {name: value for name, value in fields.items() if value is not None}
        return cls.model_validate(portable | given)

    def prepare(self, chat: ChatProcessor, *, may_only_prefill: bool = False) -> PreparedChat:
        """Make the requests for the engine."""
        check_between("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs.", "Set logprobs to true.", "top_logprobs")
        if self.echo:
            raise RequestError("A chat has no echo.", "Use /v1/completions.", "echo")
        options = self.options(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return chat.prepare(
            self.conversation(),
            options,
            self.answer_format(),
            add_special_tokens=self.add_special_tokens,
            may_only_prefill=may_only_prefill,
        )


def as_response_format(flat: Json | None) -> Json | None:
    """A chat's `response_format`, from the form of the other APIs, in which `schema` stands beside `type`."""
    if not flat:
        return flat
    return {"type": flat.get("type"), "json_schema": flat}


def log_hosted_tools(tool_types: list[str]) -> None:
    """Say which of a request's tools are left out, because only the API's own vendor can run them."""
    if tool_types:
        names = ", ".join(sorted({ascii(name[:40]) for name in tool_types})[:10])
        log.info("Left out tools that this server cannot run: %s.", names)


@router.post("/v1/chat/completions", response_model=ChatCompletion)
def create_chat_completion(body: Annotated[ChatBody, fastapi.Body(examples=[_EXAMPLE])], context: Context) -> ChatReply:
    """Answer a conversation, with text, reasoning or tool calls."""
    return ChatReply(context, body, body.prepare(context.chat), include_reasoning=body.include_reasoning)
