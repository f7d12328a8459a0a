"""OpenAI's /v1/chat/completions: the request and the route. The other chat APIs are translated into this request."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import Field

from nybble_server.api.protocols.body import MAX_MESSAGES, MAX_TOOLS, Body, Many, TextPart
from nybble_server.api.protocols.chat_reply import ChatCompletion, ChatReply
from nybble_server.api.protocols.generation import GenerationBody, ranged
from nybble_server.api.protocols.route import Context, JsonRoute, error_responses
from nybble_server.engine.sampling_params import MAX_LOGPROBS, RequestError, check_between
from nybble_server.text.chat_processor import ChatProcessor, PreparedChat
from nybble_server.text.conversation import TOOL_NAME_PATTERN, Conversation, Json

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
_RESERVED_VARIABLES = {"messages", "tools", "chat_template"}
# A request to another chat API may carry these fields of ours too.
_PORTABLE_FIELDS = {*GenerationBody.model_fields, "chat_template_kwargs"} - {"n", "stream_options", "echo"}

router = fastapi.APIRouter(route_class=JsonRoute, tags=["OpenAI"], responses=error_responses())


class CalledFunction(Body):
    """The function of an earlier call. Its arguments are a JSON object, or the text of one."""

    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    """A call that the assistant made earlier."""

    id: str = ""
    function: CalledFunction


class Message(Body):
    """One turn of a chat. Other fields, such as `reasoning`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = Field(None, description="Only the assistant's may be unset.")
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
    description: str = ""
    parameters: Json = Field({}, description="A JSON schema.")
    strict: bool = Field(False, description="Enforce the schema even if `tool_choice` is `auto`.")


class Tool(Body):
    """A tool, or as `tool_choice` the one to call."""

    type: Literal["function"] = "function"
    function: Function


class ConversationBody(Body):
    """The fields that decide a chat's prompt."""

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    documents: Many[Json] | None = None
    reasoning_effort: str | None = Field(None, description="`none` switches the template's `enable_thinking` off.")
    add_special_tokens: bool = False
    sanitize_control_tokens: bool | None = Field(None, description="Always so, and false is refused.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")

    def conversation(self, parallel_tool_calls: bool | None = None) -> Conversation:
        """The fields as the text package takes them."""
        reserved = _RESERVED_VARIABLES & self.chat_template_kwargs.keys()
        if reserved:
            cause = f"chat_template_kwargs cannot set {min(reserved)}."
            raise RequestError(cause, "Leave it out.", "chat_template_kwargs")
        variables = dict(self.chat_template_kwargs)
        for name in ("add_generation_prompt", "continue_final_message", "documents", "sanitize_control_tokens"):
            if getattr(self, name) is not None:
                variables[name] = getattr(self, name)
        return Conversation.from_openai(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            template_variables=variables,
        )


class ChatBody(GenerationBody, ConversationBody):
    """A request for the assistant's next turn."""

    max_completion_tokens: int | None = Field(None, description="Takes the place of `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = ranged(0, 0, MAX_LOGPROBS, "Alternatives for each token. Needs `logprobs`.")
    parallel_tool_calls: bool | None = None
    include_reasoning: bool = True

    @classmethod
    def translated(cls, source: Body, **fields: Any) -> Self:
        """The chat that another API's request stands for. `fields` are its translated ones; None means unset."""
        portable = {name: value for name, value in source.extras.items() if name in _PORTABLE_FIELDS}
        given = {name: value for name, value in fields.items() if value is not None}
        return cls.model_validate(portable | given)

    def prepare(self, chat: ChatProcessor) -> PreparedChat:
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
        conversation = self.conversation(self.parallel_tool_calls)
        return chat.prepare(conversation, options, self.answer_format(), add_special_tokens=self.add_special_tokens)


def as_response_format(flat: Json | None) -> Json | None:
    """A chat's `response_format`, from the form of the other APIs, in which `schema` stands beside `type`."""
    if not flat:
        return flat
    return {"type": flat.get("type"), "json_schema": flat}


@router.post("/v1/chat/completions", response_model=ChatCompletion)
def create_chat_completion(body: Annotated[ChatBody, fastapi.Body(examples=[_EXAMPLE])], context: Context) -> ChatReply:
    """Answer a conversation, with text, reasoning or tool calls."""
    return ChatReply(context, body, body.prepare(context.chat), include_reasoning=body.include_reasoning)
