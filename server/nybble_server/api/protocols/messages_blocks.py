"""The turns of a request to /v1/messages, and their translation into a chat's messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from nybble_server.api.protocols.body import Body, Many, TextPart
from nybble_server.api.protocols.messages_reply import reasoning_in
from nybble_server.text.conversation import Json

# Claude Code begins its system prompt with this line, which changes in each request and would spoil the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_BLOCK_TAGS = {
    "text": "text",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "tool_use": "tool_use",
    "tool_result": "tool_result",
}


class ThinkingParam(Body):
    """The assistant's earlier reasoning."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseParam(Body):
    """A call that the assistant made earlier."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = ""


class BlockParam(Body):
    """Text, text documents and search results are read. An image or a PDF is treated as in a chat."""

    type: str


class OtherParam(BlockParam):
    """A block that has no class of its own."""

    type: str = Field(json_schema_extra={"not": {"enum": list(_BLOCK_TAGS)}})


class ToolResultParam(Body):
    """The result of an earlier call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[BlockParam] = ""
    is_error: bool = False

    def as_chat(self) -> Json:
        """The chat message that holds this result."""
        parts = _as_parts(self.content)
        if self.is_error:
            first_text = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
            parts.insert(0, _text_part(f"Error: {first_text}"))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


def _block_tag(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    return _BLOCK_TAGS.get(str(kind), "other")


_ContentParam = Annotated[
    Annotated[TextPart, Tag("text")]
    | Annotated[ThinkingParam, Tag("thinking")]
    | Annotated[ToolUseParam, Tag("tool_use")]
    | Annotated[ToolResultParam, Tag("tool_result")]
    | Annotated[OtherParam, Tag("other")],
    Discriminator(_block_tag),
]


class MessageParam(Body):
    """One turn. If the last is the assistant's, it is the beginning of the answer."""

    role: Literal["user", "assistant", "system"]
    content: str | Many[_ContentParam] = Field(description="Turns in a row of one role are joined.")

    def as_chat(self) -> list[Json]:
        """The chat messages of this turn: one for each tool result, and then one for the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results: list[Json] = []
        parts: list[Json] = []
        thoughts: list[str] = []
        calls: list[Json] = []
        for block in self.content:
            match block:
                case ThinkingParam():
                    thoughts.append(block.thinking or reasoning_in(block.signature))
                case ToolUseParam():
                    calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
                case ToolResultParam():
                    results.append(block.as_chat())
                case _:
                    parts += _block_as_parts(block.model_dump())
        if results and not (parts or thoughts or calls):
            return results
        rest = {"role": self.role, "content": parts, "reasoning": "".join(thoughts) or None, "tool_calls": calls}
        return [*results, rest]


def system_text(system: str | list[TextPart]) -> str:
    """The text of the request's `system`."""
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
    return "\n".join(text for text in kept if text)


def _as_parts(content: Any) -> list[Json]:
    """A chat's parts for a string or a list of blocks."""
    if not isinstance(content, list):
        return [_text_part(str(content))]
    blocks = [block.model_dump() if isinstance(block, Body) else block for block in content]
    return [part for block in blocks for part in _block_as_parts(block)]


def _block_as_parts(block: Any) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [_text_part(text)]
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _labels(block, "title", "context") + _as_parts(body)
        case {"type": "search_result", "content": body}:
            return _labels(block, "title", "source") + _as_parts(body)
        case {"type": "compaction", "content": str(summary)}:
            return [_text_part(summary)]
        case {"type": "tool_reference", "tool_name": str(name)}:  # every tool is in the prompt from the start
            return [_text_part(f"The tool {name} can be called.")]
        case {"type": "server_tool_use" | "mcp_tool_use", "name": str(name), "input": arguments}:
            return [_text_part(f"[{name}: {json.dumps(arguments, ensure_ascii=False)}]")]
        case {"type": str(kind)}:
            return [{"type": kind}]
    return [{"type": "unknown"}]


def _labels(block: Json, *names: str) -> list[Json]:
    return [_text_part(f"{name.capitalize()}: {block[name]}") for name in names if block.get(name)]


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
