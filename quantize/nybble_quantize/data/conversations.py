"""Reads a published conversation, ShareGPT's or OpenAI's, as messages in OpenAI's form whose content is plain text."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from nybble_model.errors import NybbleError

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_SPEAKER_FIELDS = ("role", "from")
_CONTENT_FIELDS = ("content", "value", "tool_calls", "function_call", "refusal")
_KEPT_TEXTS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")  # which templates may read
_REMEDY = 'Write each as {"role": ..., "content": ...}, or as {"from": ..., "value": ...}.'


class Conversation(list[Message]):
    """The messages of a chat, with the `tools` that it offers the model."""

    def __init__(self, messages: Iterable[Message], tools: Any = None) -> None:
        super().__init__(messages)
        self.tools = _without_nulls(tools) or None

    def __repr__(self) -> str:
        """All of its content: rows are shuffled, and runs told apart, by their reprs."""
        return super().__repr__() if self.tools is None else f"{super().__repr__()} with tools {self.tools!r}"


def is_message(value: object) -> bool:
    """Whether a value has a speaker and content, which may be null."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        return False
    names = {str(name).strip().lower() for name in value}
    return not names.isdisjoint(_SPEAKER_FIELDS) and not names.isdisjoint(_CONTENT_FIELDS)


def read_conversation(messages: Iterable[object], where: str) -> Conversation:
    """The conversation, which is empty if no message holds anything. Errors call it `where`."""
    read = [_read_message(message, f"{where}, message {number}") for number, message in enumerate(messages, 1)]
    has_content = any(message["content"].strip() or "tool_calls" in message for message in read)
    return Conversation(read if has_content else [])


def _read_message(value: object, where: str) -> Message:
    fields = _fields_of(value)
    speaker = fields.get("role", fields.get("from"))
    if not is_message(value) or not isinstance(speaker, str):
        raise NybbleError(f"{where} lacks a role or its content: {reprlib.repr(value)}.", _REMEDY)
    role = speaker.strip().lower()
    content = fields.get("content", fields.get("value", fields.get("refusal", "")))
    message: Message = {"role": _ROLES.get(role, role), "content": _text_of(content, where)}
    message |= {name: fields[name] for name in _KEPT_TEXTS if isinstance(fields.get(name), str)}

    calls = fields.get("tool_calls") or []
    if fields.get("function_call"):  # the form that OpenAI's API had before tools
        calls = [fields["function_call"]]
    if not isinstance(calls, list | tuple):
        raise NybbleError(f"{where} has tool_calls that are not a list.", "Write them as OpenAI's API does.")
    if calls:
        message["tool_calls"] = [_read_call(call, where) for call in calls]
    return message


def _text_of(content: Any, where: str) -> str:
    """The text of a string or of content parts. Images, audio and files are left out."""
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):  # an answer such as 42
        return str(content)
    if isinstance(content, Mapping):  # a tool's result
        return _as_json(content, where)
    if not isinstance(content, list | tuple):
        raise NybbleError(f"{where} has the content {reprlib.repr(content)}, which is not text.", _REMEDY)
    texts = []
    for part in content:
        fields = _fields_of(part)
        text = fields.get("text", fields.get("refusal"))
        if "type" not in fields and "text" not in fields:
            texts.append(part if isinstance(part, str) else _as_json(part, where))
        elif isinstance(text, str):
            texts.append(text)
    return "\n".join(texts)


def _read_call(value: object, where: str) -> dict[str, Any]:
    call = _fields_of(value)
    function = _fields_of(call.get("function") or call.get("custom") or call)
    if not isinstance(function.get("name"), str):
        raise NybbleError(f"{where} has a tool call that names no function.", "Write it as OpenAI's API does.")
    arguments = function.get("arguments", {"input": function["input"]} if "input" in function else {})
    if not isinstance(arguments, str):
        arguments = _as_json(_without_nulls(arguments), where)
    named = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": named}


def _as_json(value: object, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise NybbleError(f"{where} holds {reprlib.repr(value)}, which is not text or JSON.", _REMEDY) from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(item) for item in value]
    return value


def _fields_of(value: Any) -> dict[str, Any]:
    """The fields that a dict, or an object of the OpenAI client, has set. Any other value has none."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        return {}
    fields = {str(name).strip().lower(): item for name, item in value.items() if item is not None}
    return {name: item.tolist() if hasattr(item, "tolist") else item for name, item in fields.items()}
