"""Rearranges a conversation's turns for a chat template that would drop some of them, or refuse them."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nybble_server.text.conversation import Message

SYSTEM_ROLES = ("system", "developer")

_MISSING_QUESTION = "[The conversation begins.]"


def join_system_messages(messages: list[Message]) -> list[Message]:
    """Make one first message of all system messages, wherever they stand."""
    system = [message for message in messages if message.role in SYSTEM_ROLES]
    if not system:
        return messages
    others = [message for message in messages if message.role not in SYSTEM_ROLES]
    return [replace(_join(system), role="system"), *others]


def add_to_system_message(messages: list[Message], text: str) -> list[Message]:
    """Put `text` at the end of the first message if that is a system message, and otherwise in a new one."""
    addition = Message(role="system", content=text)
    if messages and messages[0].role in SYSTEM_ROLES:
        return [_join([messages[0], addition]), *messages[1:]]
    return [addition, *messages]


def system_message_to_user(messages: list[Message]) -> list[Message]:
    """Make a first system message the beginning of the user's first turn."""
    if not messages or messages[0].role not in SYSTEM_ROLES:
        return messages
    num_joined = 2 if len(messages) > 1 and messages[1].role == "user" else 1
    return [replace(_join(messages[:num_joined]), role="user"), *messages[num_joined:]]


def join_repeated_roles(messages: list[Message]) -> list[Message]:
    """Make one turn of the user's, or of the assistant's, messages in a row."""
    turns = []
    for role, run in itertools.groupby(messages, key=lambda message: message.role):
        if role in ("user", "assistant"):
            turns.append(_join(list(run)))
        else:
            turns += run
    return turns


def alternate(messages: list[Message]) -> list[Message]:
    """Make the turns alternate, beginning with the user's. The assistant's empty turns are left out."""
    kept = [message for message in messages[:-1] if message.role != "assistant" or not message.is_empty]
    turns = join_repeated_roles(kept + messages[-1:])
    first = 1 if turns and turns[0].role in SYSTEM_ROLES else 0
    if first == len(turns) or turns[first].role != "user":
        turns.insert(first, Message(role="user", content=_MISSING_QUESTION))
    return turns


def describe_documents(documents: Any) -> str:
    """The text of a chat's `documents`, for a template that does not read them."""
    return f"Use these documents to answer:\n{json.dumps(documents, ensure_ascii=False, default=str)}"


def _join(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        tool_calls=[call for message in messages for call in message.tool_calls],
        extras={name: value for message in reversed(messages) for name, value in message.extras.items()},
    )
