"""Turns a conversation into text with a model's chat template, so that none of it is refused or lost."""

import json
from functools import cached_property
from typing import Any

from nybble_model.errors import NybbleError
from nybble_model.text.chat_template import TemplateFault
from nybble_model.text.control_tokens import ControlTokens, Mask
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.conversations import Message

_DATE = "2025-06-16"  # some templates write the date, and a run must give the same bytes on any day


class ChatRenderer:
    """Renders conversations for one model. As in the server, a message's text never becomes control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, markers=())

    def encode(self, conversation: list[Message], prefix: str) -> list[int]:
        """The token ids of `prefix` and then the conversation."""
        messages = [_with_decoded_arguments(message) for message in conversation]
        tools = getattr(conversation, "tools", None)
        text = prefix + self.render(messages, tools)

        def render_masked(mask: Mask) -> str:
            masked = mask.hide([messages, tools])
            return text if masked == [messages, tools] else prefix + self.render(*masked)

        return self._control_tokens.encode(text, render_masked, add_special_tokens=False)

    def render(self, messages: list[Message], tools: Any = None, **variables: Any) -> str:
        """The messages as they are if the template takes them whole, and otherwise as plain alternating turns.

        `variables` are the template's, such as `add_generation_prompt`.
        """
        template = self._tokenizer.template
        if template is None:
            return "\n\n".join(_as_text(message) for message in _with_tools_as_text(messages, tools))
        source = template.source(with_tools=bool(tools))
        if "tools" not in source:
            messages, tools = _with_tools_as_text(messages, tools), None
        if "tool_calls" not in source:
            messages = [_with_calls_as_text(message) for message in messages]
        try:
            text = self._tokenizer.render_chat(messages, tools=tools, fixed_date=_DATE, **variables)
            if _holds_every_request(text, messages):
                return text
        except TemplateFault:
            raise
        except NybbleError:
            pass  # some templates have no system or tool role, or want the user and the assistant to alternate
        turns = _alternating(_with_tools_as_text(messages, tools))
        return self._tokenizer.render_chat(turns, fixed_date=_DATE, **variables)


def _holds_every_request(text: str, messages: list[Message]) -> bool:
    """Whether no turn was dropped for its role. Templates rewrite the assistant's, and may quote a tool's as JSON."""
    for message in messages:
        content = message["content"].strip()
        forms = (content, json.dumps(content)[1:-1], json.dumps(content, ensure_ascii=False)[1:-1])
        if message["role"] != "assistant" and not any(form in text for form in forms):
            return False
    return True


def _with_decoded_arguments(message: Message) -> Message:
    """Templates want a call's arguments as an object, though OpenAI's API holds them as JSON, which may be cut."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        try:
            arguments = json.loads(call["function"]["arguments"])
        except (ValueError, RecursionError):
            arguments = call["function"]["arguments"]
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_tools_as_text(messages: list[Message], tools: Any) -> list[Message]:
    if not tools:
        return messages
    description = json.dumps(tools, ensure_ascii=False, default=str)
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{description}"}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _with_calls_as_text(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": _as_text(message)}


def _as_text(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _alternating(messages: list[Message]) -> list[Message]:
    """The user's and the assistant's turns, starting with the user's. All other roles count as the user."""
    turns = [{"role": "user", "content": ""}]
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if role != turns[-1]["role"]:
            turns.append({"role": role, "content": ""})
        turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], _as_text(message)]))
    return turns
