"""Writes tools, calls and results into the messages' text, for a chat template that would drop them without a word."""

import json
from dataclasses import replace

from nybble_server.text.conversation import Message, Tool
from nybble_server.text.dialects.base import Dialect


def with_tools_in_text(messages: list[Message], tools: list[Tool], dialect: Dialect) -> list[Message]:
    """The same conversation, with no `tool_calls` and no `tool` role. The first message describes the tools."""
    turns: list[Message] = []
    previous_role = None
    for message in messages:
        content = message.content
        if message.tool_calls:
            content = f"{content}\n{dialect.spell(message.tool_calls)}".lstrip()
        if message.role == "tool":
            results = f"<tool_response>\n{content}\n</tool_response>"
            if previous_role == "tool":  # results in a row make one turn
                results = f"{turns.pop().content}\n{results}"
            turns.append(Message(role="user", content=results))
        else:
            turns.append(replace(message, content=content, tool_calls=()))
        previous_role = message.role
    if tools and turns:
        turns[0] = replace(turns[0], content=f"{_describe(tools, dialect)}\n\n{turns[0].content}")
    return turns


def _describe(tools: list[Tool], dialect: Dialect) -> str:
    listed = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{dialect.example}"
