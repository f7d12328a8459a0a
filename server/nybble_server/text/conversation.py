"""A chat request as plain data: its messages, its tools and the variables of the chat template.

The HTTP routes and `nybble.LLM` both make one from values in OpenAI's shapes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import regex  # whose \w takes combining marks, as that of the API's schema does

from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.json_input import read_json_object

Json = dict[str, Any]
ToolChoice = Literal["none", "auto", "required", "named"]

TOOL_NAME_PATTERN = r"^[\w.:/-]{1,128}$"  # such a name needs no escaping in any dialect

CUSTOM_INPUT = "input"  # to the model, a custom tool is a function with this one parameter
INVALID_ARGUMENTS = "INVALID_JSON"  # the key of arguments that are not a JSON object
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message; the first that it has counts

_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "refusal")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Json  # a JSON schema
    strict: bool  # a grammar enforces the schema, even if the model may also answer with text
    is_custom: bool = False  # its caller sends and gets plain text in place of JSON arguments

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

    @property
    def is_empty(self) -> bool:
        """Whether it has neither text nor calls."""
        return not self.content.strip() and not self.tool_calls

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
    allowed_tools: frozenset[str] | None  # the names that tool_choice limits calls to; one if it is "named"
    parallel_tool_calls: bool | None  # None: unset
    template_variables: Json
    reasoning_budget: int | None = None  # in tokens
    joins_repeated_roles: bool = False  # even if the template takes them apart
    drops_oldest_turns: bool = False  # when the prompt is too long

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
        if not variables.pop("sanitize_control_tokens", True):
            cause = "sanitize_control_tokens cannot be false: a message's text never becomes control tokens."
            raise RequestError(cause, "Send a prompt that has them as a plain completion.", "sanitize_control_tokens")
        mode, allowed_tools = _read_tool_choice(tool_choice)
        _check_last_message(messages)
        return Conversation(
            messages=[_read_message(message) for message in messages],
            tools=[_read_tool(tool) for tool in tools],
            tool_choice=mode,
            allowed_tools=allowed_tools,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=variables,
            reasoning_budget=0 if reasoning_effort == "none" else None,
        )


def placeholder(kind: object) -> str:
    """What stands in a prompt for something that a model cannot read, such as an image."""
    return f"[Left out, because only text can be read: {str(kind)[:100]}]"


def _fields_of(value: Any) -> Json:
    """The fields that a dict, or an object of the OpenAI client, has set. Any other value has none."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        return {}
    return {name: item for name, item in value.items() if item is not None}


def _check_last_message(messages: Sequence[Any]) -> None:
    """Refuse a new question that the model cannot read.

    Anything earlier gets a placeholder instead: a client sends its history again and again, and cannot change it.
    """
    roles = [_fields_of(message).get("role") for message in messages[-2:]]
    if not roles or roles[-1] not in ("user", "system", "developer"):
        return
    content = _fields_of(messages[-1]).get("content")
    if content is None:
        raise RequestError(f"A {roles[-1]} message has no content.", "Give it a string.", "messages")
    if roles[0] == "tool" or not isinstance(content, list | tuple):  # agents put a tool's image in such a message
        return
    for part in map(_fields_of, content):
        if _text_of(part) is None:
            cause = f"The last message has a part of type {str(part.get('type'))[:100]!r}, which is not text."
            raise RequestError(cause, "Give a string or a list of text parts.", "messages")


def _read_message(value: Any) -> Message:
    fields = _fields_of(value)
    role = fields.get("role")
    if not isinstance(role, str):
        raise RequestError("A message has no role.", 'Write it as {"role": ..., "content": ...}.', "messages")
    calls = list(fields.get("tool_calls", ()))
    if "function_call" in fields:  # with the role `function`, the form that OpenAI's API had before tools
        calls.append({"function": fields["function_call"]})
    call_id = fields.get("tool_call_id", "" if role == "function" else None)
    return Message(
        role="tool" if role == "function" else role,
        content=_read_content(fields.get("content", "")) or str(fields.get("refusal", "")),
        tool_calls=[_read_call(call) for call in calls],
        tool_call_id=None if call_id is None else str(call_id),
        extras={name: item for name, item in fields.items() if name not in _MESSAGE_FIELDS},
    )


def _read_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise RequestError("A message's content is not text.", "Give a string or a list of text parts.", "messages")
    texts = []
    for part in map(_fields_of, content):
        text = _text_of(part)
        if text is None and "type" not in part:
            raise RequestError("A part of a message is not text.", 'Write {"type": "text", "text": ...}.', "messages")
        if part.get("type") not in _REASONING_PARTS:  # another provider's, which is no part of the answer
            texts.append(placeholder(part["type"]) if text is None else text)
    return "\n".join(texts)


def _text_of(part: Json) -> str | None:
    text = part.get("text", part.get("refusal"))
    return text if isinstance(text, str) else None


def _read_call(value: Any) -> EarlierCall:
    fields = _fields_of(value)
    function = _fields_of(fields.get("function") or fields.get("custom"))
    name = function.get("name")
    if not isinstance(name, str):
        remedy = 'Write it as {"id": ..., "function": {"name": ..., "arguments": ...}}.'
        raise RequestError("An earlier tool call names no function.", remedy, "messages")
    if "function" in fields:
        arguments = _read_arguments(function.get("arguments", ""))
    else:
        arguments = {CUSTOM_INPUT: function.get("input", "")}
    return EarlierCall(id=str(fields.get("id", "")), name=name, arguments=arguments)


def _read_arguments(arguments: Any) -> Json:
    """Templates want the arguments decoded, though OpenAI's API holds them as JSON text, which may have been cut."""
    if isinstance(arguments, Mapping):
        return dict(arguments)
    try:
        text = str(arguments).strip() or "{}"
        return read_json_object(text.encode(), msgspec.json.decode)  # which refuses half a surrogate pair
    except (RequestError, UnicodeError):
        return {INVALID_ARGUMENTS: arguments}


def _read_tool(value: Any) -> Tool:
    fields = _fields_of(value)
    is_custom = fields.get("type") == "custom"
    function = _as_function(_fields_of(fields.get("custom"))) if is_custom else _fields_of(fields.get("function"))
    match {"description": "", "parameters": {}, "strict": False} | function:
        case {"name": str(name), "description": str(text), "parameters": dict(schema), "strict": bool(strict)}:
            if not regex.fullmatch(TOOL_NAME_PATTERN, name):
                remedy = "Use 1 to 128 letters, digits, and the characters _ . : / -."
                raise RequestError(f"A tool cannot be named {name[:200]!r}.", remedy, "tools")
            return Tool(name=name, description=text, parameters=schema, strict=strict, is_custom=is_custom)
    remedy = 'Write it as {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}.'
    raise RequestError("A tool is not valid.", remedy, "tools")


def _as_function(custom: Json) -> Json:
    """The function that stands for a custom tool. A regex is enforced, and another grammar is shown to the model."""
    text_format = _fields_of(custom.get("format"))
    grammar = _fields_of(text_format.get("grammar")) or text_format  # a chat nests it, and /v1/responses does not
    schema = {"type": "string", "description": "The tool's whole input, as plain text."}
    is_regex = grammar.get("syntax") == "regex"
    if is_regex:
        schema["pattern"] = f"^(?:{str(grammar.get('definition', '')).removeprefix('^').removesuffix('$')})$"
    elif "definition" in grammar:
        schema["description"] += f" It must follow this grammar:\n{grammar['definition']}"
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: schema}, "required": [CUSTOM_INPUT]}
    return custom | {"parameters": parameters, "strict": is_regex}


def _read_tool_choice(value: Any) -> tuple[ToolChoice, frozenset[str] | None]:
    if value in ("none", "auto", "required"):
        return value, None
    match _fields_of(_fields_of(value).get("allowed_tools")):
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, frozenset(_chosen_name(tool) for tool in tools)
    return "named", frozenset([_chosen_name(value)])


def _chosen_name(value: Any) -> str:
    fields = _fields_of(value)
    name = _fields_of(fields.get("function") or fields.get("custom")).get("name")
    if not isinstance(name, str):
        remedy = 'Use "none", "auto", "required", allowed_tools or {"type": "function", "function": {"name": ...}}.'
        raise RequestError("tool_choice is not valid.", remedy, "tool_choice")
    return name
