"""The tools of a request to /v1/messages, and their translation into a chat's."""

import json
from typing import Any, Literal

from pydantic import Field

from nybble_server.api.protocols.body import Body, Many
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json


def _function(description: str, required: list[str], **properties: Json) -> Json:
    return {
        "description": description,
        "parameters": {"type": "object", "properties": properties, "required": required},
    }


def _field(kind: str, description: str, **keywords: Any) -> Json:
    return {"type": kind, "description": description, **keywords}


def _file_tool(description: str, commands: list[str], **properties: Json) -> Json:
    return _function(
        description,
        ["command"],
        command=_field("string", "What to do.", enum=["view", "create", "str_replace", "insert", *commands]),
        path=_field("string", "The file or folder."),
        view_range=_field("array", "For view: the first and the last line.", items={"type": "integer"}),
        file_text=_field("string", "For create: all of the text."),
        old_str=_field("string", "For str_replace: text that is in the file exactly once."),
        new_str=_field("string", "For str_replace: what takes its place."),
        insert_line=_field("integer", "For insert: the line after which to insert, or 0."),
        insert_text=_field("string", "For insert: the new lines."),
        **properties,
    )


# The client runs these, but sends no schema, because Anthropic's models know them. By their type, without its date.
_CLIENT_TOOLS = {
    "bash": _function(
        "Run a command in a bash shell, which keeps its state between calls.",
        [],
        command=_field("string", "The command line."),
        restart=_field("boolean", "Start a new shell instead."),
    ),
    "text_editor": _file_tool("View, create and edit text files.", []),
    "memory": _file_tool(
        "Keep notes between conversations, as files in the folder /memories.",
        ["delete", "rename"],
        old_path=_field("string", "For rename: the present path."),
        new_path=_field("string", "For rename: the new path."),
    ),
}


class ToolParam(Body):
    """A function that the model may call, or Anthropic's bash, text editor or memory tool. Others are left out."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: Many[Json] = Field([], description="They are added to the description.")
    strict: bool = False

    def as_chat(self) -> Json | None:
        """The tool as a chat has it, or None if only Anthropic can run it."""
        if self.type == "custom":
            if self.input_schema is None:
                raise RequestError(f"The tool {self.name[:200]!r} has no input_schema.", "Give it one.", "tools")
            function: Json | None = {"description": self.description, "parameters": self.input_schema}
        else:
            function = _CLIENT_TOOLS.get(self.type.rpartition("_")[0])
        if function is None:
            return None
        description = function["description"]
        if self.input_examples:
            description += f"\nExamples of its arguments: {json.dumps(self.input_examples, ensure_ascii=False)}"
        return {"function": function | {"name": self.name, "description": description, "strict": self.strict}}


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
