"""The input items and the tools of a request to /v1/responses, and their translation into a chat's."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, SkipValidation, Tag

from nybble_server.api.protocols.body import MAX_TOOLS, Body, Many
from nybble_server.api.protocols.chat import ContentPart
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json, placeholder

_ITEM_TAGS = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "call",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "additional_tools": "tools",
    "tool_search_output": "tools",
}
_READABLE_FIELDS = ("action", "operation", "arguments", "code", "output")  # of the items of other kinds of tool


class ToolParam(Body):
    """A `function`, a `custom` tool, or a `namespace` of them. A tool of any other type is left out."""

    type: str
    name: str = ""
    namespace: str | None = Field(None, description="In `tool_choice`, that of the tool to call.")
    description: str = ""
    parameters: Json = Field({}, description="A function's JSON schema.")
    strict: bool = Field(False, description="Enforce the schema even if `tool_choice` is `auto`.")
    format: Json = Field({}, description="Of a custom tool. A regex is enforced. A Lark grammar is shown to the model.")
    tools: Annotated[Many["ToolParam"], Field(max_length=MAX_TOOLS)] = Field([], description="Those of a namespace.")

    @property
    def is_hosted(self) -> bool:
        """Whether it is of a type that only OpenAI's own models and servers know."""
        return self.type not in ("function", "custom", "namespace")

    @property
    def full_name(self) -> str:
        """The name that the model knows it by."""
        return _full_name(self.namespace, self.name)

    def members(self) -> Iterator["ToolParam"]:
        """The tool itself, or those of a namespace. The first of these carries the namespace's description."""
        if self.type != "namespace":
            yield self
            return
        for index, tool in enumerate(self.tools):
            description = tool.description
            if index == 0 and self.description:
                description += f"\nAbout all of {self.name}: {self.description}"
            yield tool.model_copy(update={"namespace": self.name, "description": description})

    def as_chat(self) -> Json:
        """The tool as a chat has it."""
        fields = self.model_dump(include={"description", "parameters", "strict", "format"})
        return {"type": self.type, self.type: fields | {"name": self.full_name}}


class InputMessage(Body):
    """A turn's text."""

    type: SkipValidation[Literal["message"]] = "message"  # `_item_tag` has read it
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[ContentPart] = ""


class InputReasoning(Body):
    """The assistant's earlier reasoning."""

    type: Literal["reasoning"]
    content: Many[ContentPart] = []
    summary: Many[ContentPart] = Field([], description="Read if there is no content.")


class InputCall(Body):
    """A call that the assistant made earlier: a function's has `arguments`, and a custom tool's has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""

    def as_chat(self) -> Json:
        """The call as a chat has it."""
        name = _full_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return {"id": self.call_id, "custom": {"name": name, "input": self.input}}
        return {"id": self.call_id, "function": {"name": name, "arguments": self.arguments}}


class InputCallOutput(Body):
    """The result of an earlier call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: str | Many[ContentPart] = ""


class InputTools(Body):
    """Tools that are offered from here on."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Annotated[Many[ToolParam], Field(max_length=MAX_TOOLS)] = []


class OtherItem(Body):
    """An item of another type, such as a hosted tool's call. The model gets a note of it."""

    type: str = Field(json_schema_extra={"not": {"enum": list(_ITEM_TAGS)}})

    def as_text(self) -> str:
        """The note."""
        if self.type == "item_reference":
            cause = "An item_reference needs stored state, and this server keeps none."
            raise RequestError(cause, "Send the item itself, as clients do with store set to false.", "input")
        readable = {name: self.extras[name] for name in _READABLE_FIELDS if name in self.extras}
        return f"[{self.type}: {json.dumps(readable, ensure_ascii=False)}]" if readable else placeholder(self.type)


def _item_tag(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return _ITEM_TAGS.get(str(item.get("type") or "message"), "other")


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[InputCall, Tag("call")]
    | Annotated[InputCallOutput, Tag("output")]
    | Annotated[InputTools, Tag("tools")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(_item_tag, custom_error_type="item", custom_error_message="Each item should be an object"),
]


def as_messages(items: Sequence[InputItem]) -> list[Json]:
    """The chat messages of a request's items."""
    messages: list[Json] = []
    for item in items:
        match item:
            case InputReasoning():
                text = "\n".join(part.text or "" for part in item.content or item.summary)
                if text:  # another server's may be only encrypted
                    _assistant_turn(messages, unless_it_has={"reasoning", "content", "tool_calls"})["reasoning"] = text
            case InputMessage(role="assistant"):
                _assistant_turn(messages, unless_it_has={"content"})["content"] = item.content
            case InputMessage():
                messages.append({"role": item.role, "content": item.content})
            case InputCall():
                _assistant_turn(messages, unless_it_has=set()).setdefault("tool_calls", []).append(item.as_chat())
            case InputCallOutput():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            case OtherItem() if item.type.endswith("_call"):
                _assistant_turn(messages, unless_it_has={"content"})["content"] = item.as_text()
            case OtherItem():
                messages.append({"role": "user", "content": item.as_text()})
    return messages


def _assistant_turn(messages: list[Json], *, unless_it_has: set[str]) -> Json:
    """The assistant's last turn, or a new one. A turn's reasoning, text and calls come as items, in that order."""
    is_assistants = bool(messages) and messages[-1]["role"] == "assistant"
    if not is_assistants or unless_it_has & messages[-1].keys():
        messages.append({"role": "assistant"})
    return messages[-1]


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace[:128]}.{name}" if namespace else name
