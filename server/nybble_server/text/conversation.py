"""A chat request as plain data: its messages, its tools and the variables of the chat template.

The HTTP routes and `nybble.LLM` both make one from values in OpenAI's shapes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import regex  # whose \w takes combining marks, as that of the API's schema does

from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.json_input import read_json_object

Json = dict[str, Any]
ToolChoice = Literal["none", "auto", "required", "named"]

TOOL_NAME_PATTERN = r"^[\w.:/-]{1,128}$"  # such a name needs no escaping in any dialect

_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id")


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool  # a grammar enforces the schema, even if the model may also answer with text

    def for_template(self) -> Json:
        """The tool in the shape that chat templates read."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True, kw_only=True)
class EarlierCall:
    """A tool call in the conversation's history."""

    id: str
    name: str
    arguments: Json

    def for_template(self) -> Json:
        """The call in the shape that chat templates read."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str
    tool_calls: Sequence[EarlierCall] = ()
    tool_call_id: str | None = None  # of the call whose result this is
    extras: Json = field(default_factory=dict)  # other fields, such as `reasoning`, which the template may read

    def for_template(self) -> Json:
        """The message in the shape that chat templates read."""
        turn = {**self.extras, "role": self.role, "content": self.content}
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id is not None:
            turn["tool_call_id"] = self.tool_call_id
        return turn


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """All that decides a chat's prompt, and which tools its answer may call."""

    messages: list[Message]
    tools: list[Tool]
    tool_choice: ToolChoice
    named_tool: str | None  # exactly when tool_choice is "named"
    parallel_tool_calls: bool | None  # None: unset
    template_variables: Json

    @staticmethod
    def from_openai(
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] = (),
        tool_choice: Any = "auto",
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        template_variables: Mapping[str, Any],
    ) -> "Conversation":
        """Read the fields of a chat request. A value of None in a message or a tool means unset."""
        variables = dict(template_variables)
        if reasoning_effort is not None:
            variables = {"enable_thinking": reasoning_effort != "none"} | variables
            variables["reasoning_effort"] = reasoning_effort
        mode, named_tool = _read_tool_choice(tool_choice)
        return Conversation(
            messages=[_read_message(message) for message in messages],
            tools=[_read_tool(tool) for tool in tools],
            tool_choice=mode,
            named_tool=named_tool,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=variables,
        )


def _fields_of(value: Any) -> Json:
    """The fields that a dict, or an object of the OpenAI client, has set. Any other value has none."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        return {}
    return {name: item for name, item in value.items() if item is not None}


def _read_message(value: Any) -> Message:
    fields = _fields_of(value)
    role = fields.get("role")
    if not isinstance(role, str):
        raise RequestError("A message has no role.", 'Write it as {"role": ..., "content": ...}.', "messages")
    if "content" not in fields and role != "assistant":
        raise RequestError(f"A {role} message has no content.", "Give it a string.", "messages")
    call_id = fields.get("tool_call_id")
    return Message(
        role=role,
        content=_read_content(fields.get("content", "")),
        tool_calls=[_read_call(call) for call in fields.get("tool_calls", ())],
        tool_call_id=None if call_id is None else str(call_id),
        extras={name: item for name, item in fields.items() if name not in _MESSAGE_FIELDS},
    )


def _read_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, Sequence):
        texts: list[Any] = [_fields_of(part).get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise RequestError("A message's content is not text.", "Give a string or a list of text parts.", "messages")


def _read_call(value: Any) -> EarlierCall:
    fields = _fields_of(value)
    function = _fields_of(fields.get("function"))
    name = function.get("name")
    if not isinstance(name, str):
        remedy = 'Write it as {"id": ..., "function": {"name": ..., "arguments": ...}}.'
        raise RequestError("An earlier tool call names no function.", remedy, "messages")
    return EarlierCall(
        id=str(fields.get("id", "")), name=name, arguments=_read_arguments(function.get("arguments", ""))
    )


def _read_arguments(arguments: Any) -> Json:
    """Templates want the arguments decoded, though OpenAI's API holds them as JSON text."""
    if isinstance(arguments, Mapping):
        return dict(arguments)
    try:
        text = str(arguments).strip() or "{}"
        return read_json_object(text.encode())
    except (RequestError, UnicodeError):
        cause = "The arguments of an earlier tool call are not a JSON object."
        raise RequestError(cause, "Correct them, or leave that call out.", "messages") from None


def _read_tool(value: Any) -> Tool:
    function = _fields_of(_fields_of(value).get("function"))
    match {"description": "", "parameters": {}, "strict": False} | function:
        case {"name": str(name), "description": str(text), "parameters": dict(schema), "strict": bool(strict)}:
            if not regex.fullmatch(TOOL_NAME_PATTERN, name):
                remedy = "Use 1 to 128 letters, digits, and the characters _ . : / -."
                raise RequestError(f"A tool cannot be named {name[:200]!r}.", remedy, "tools")
            return Tool(name=name, description=text, parameters=schema, strict=strict)
    remedy = 'Write it as {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}.'
    raise RequestError("A tool is not valid.", remedy, "tools")


def _read_tool_choice(value: Any) -> tuple[ToolChoice, str | None]:
    if value in ("none", "auto", "required"):
        return value, None
    name = _fields_of(_fields_of(value).get("function")).get("name")
    if not isinstance(name, str):
        remedy = 'Use "none", "auto", "required" or {"type": "function", "function": {"name": ...}}.'
        raise RequestError("tool_choice is not valid.", remedy, "tool_choice")
    return "named", name
