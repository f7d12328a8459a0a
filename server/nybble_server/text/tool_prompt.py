"""Writes tools, calls and results into the messages' text, for a chat template that would drop them without a word."""

import itertools
import json
from dataclasses import replace

from nybble_server.text.conversation import Message, Tool
from nybble_server.text.dialects.base import Dialect

_MAX_NAME_CHARS = 128  # any number of results may repeat one call's name

_ANSWER_OR_CALL = "If this answers my request, give me the answer in plain text. Otherwise call the next function."
_ANSWER = "Now answer my request in plain text."


def describe_tools(tools: list[Tool], dialect: Dialect) -> str:
    """The part of a system message that offers the tools."""
    listed = json.dumps([tool.for_template() for tool in tools], ensure_ascii=False)
    return f"You can call these functions:\n<tools>{listed}</tools>\n\nTo call one, write:\n{dialect.example}"


def calls_in_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """The same conversation, with each turn's calls written after its text."""
    turns = []
    for message in messages:
        if message.tool_calls:
            content = f"{message.content}\n{dialect.spell(message.tool_calls)}".lstrip()
            message = replace(message, content=content, tool_calls=())
        turns.append(message)
    return turns


def results_in_text(messages: list[Message], *, may_call: bool) -> list[Message]:
    """The same conversation, with results in a row as one turn of the user's.

    They are told in plain words, since a model that was not trained on a tag for them repeats the tag.
    """
    turns: list[Message] = []
    names: dict[str | None, str] = {}  # by call id
    for is_result, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = "\n".join(_tell_result(message, names) for message in run)
            turns.append(Message(role="user", content=f"{results}\n\n{_ANSWER_OR_CALL if may_call else _ANSWER}"))
            continue
        for message in run:
            names.update((call.id, call.name) for call in message.tool_calls)
            turns.append(message)
    return turns


def _tell_result(result: Message, names: dict[str | None, str]) -> str:
    name = names.get(result.tool_call_id) or result.extras.get("name")
    subject = f"The function {str(name)[:_MAX_NAME_CHARS]}" if name else "The function"
    return f"{subject} returned: {result.content}"
