"""Writes tools, calls and results into the messages' text, for a chat template that would drop them without a word.

A small model imitates what it sees. Shown JSON schemas it calls a function whatever is asked, and shown its own calls
it repeats them. So functions are listed as signatures, a few examples show when to call and when to answer, and earlier
calls become a list of results under the request that they serve.
"""

import itertools
import json
from dataclasses import replace
from typing import Any

from nybble_server.text.conversation import EarlierCall, Json, Message, Tool
from nybble_server.text.dialects.base import Dialect

_MAX_NAME_CHARS = 128  # any number of results may repeat one call's name
_SIMPLE_TYPES = ("string", "integer", "number", "boolean")
_SIMPLE_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}
_SIMPLE_PROPERTY_KEYS = {"type", "description", "title"}

_Step = tuple[str, Json, str]  # a function, its arguments and its result


def describe_tools(tools: list[Tool], dialect: Dialect) -> str:
    """The part of a system message that offers the tools."""
    listed = "\n".join(_describe(tool) for tool in tools)
    return (
        "Answer in plain text whenever you can.\n\n"
        f"If you need information that only one of these functions has, you may call it:\n{listed}\n\n"
        f"To call a function, write {dialect.example}"
    )


def examples(dialect: Dialect) -> list[Message]:
    """Turns that show each choice: to answer at once, to call, to call again with a result, and to answer with it."""

    def steps(request: str, calls: list[_Step], answer: str) -> list[list[Message]]:
        """An exchange for each call, and one for the answer."""
        history = [Message(role="user", content=request)]
        exchanges = []
        for name, arguments, result in calls:
            call = EarlierCall(id=name, name=name, arguments=arguments)
            exchanges.append([*fold_calls(history), Message(role="assistant", content=dialect.spell([call]))])
            history.append(Message(role="assistant", content="", tool_calls=[call]))
            history.append(Message(role="tool", content=result, tool_call_id=name))
        return [*exchanges, [*fold_calls(history), Message(role="assistant", content=answer)]]

    author_calls: list[_Step] = [("newest_ticket", {}, '{"ticket": 58}'), ("ticket_author", {"ticket": 58}, "Kim")]
    age_calls = [("get_owner", {"car": "blue car"}, "Sam"), ("get_age", {"person": "Sam"}, '{"age": 41}')]
    status_calls = [("ticket_status", {"ticket": 12}, '{"status": "closed"}')]
    exchanges = [
        *steps("Who discovered penicillin?", [], "Alexander Fleming discovered penicillin."),
        *steps("Who is the author of the newest ticket?", author_calls, "The author of the newest ticket is Kim.")[1:],
        *steps(
            "Find the owner of the blue car, then tell me the owner's age.",
            age_calls,
            "The owner, Sam, is 41 years old.",
        ),
        *steps("What is the largest ocean?", [], "The Pacific is the largest ocean."),
        *steps("What is the status of ticket 12?", status_calls, "Ticket 12 is closed."),
    ]
    return [message for exchange in exchanges for message in exchange]


def fold_calls(messages: list[Message]) -> list[Message]:
    """The same conversation, with each run of calls and results as a list at the end of the user's turn before it."""
    turns: list[Message] = []
    for is_about_calls, run in itertools.groupby(messages, key=_is_about_calls):
        if not is_about_calls:
            turns += run
            continue
        results = "\n".join(["Results so far:", *_list_results(list(run))])
        if turns and turns[-1].role == "user":
            turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n\n{results}")
        else:
            turns.append(Message(role="user", content=results))
    return turns


def is_stuck(messages: list[Message]) -> bool:
    """Whether the model has just repeated a call for one request, and has got the same result again."""
    run = list(itertools.takewhile(_is_about_calls, reversed(messages)))
    lines = _list_results(run[::-1])
    return bool(lines) and messages[-1].role == "tool" and lines[-1] in lines[:-1]


def ask_for_answer(messages: list[Message]) -> list[Message]:
    """Fold the calls of a conversation that ends with results, and ask for the answer that they give."""
    *earlier, last = fold_calls(messages)
    return [*earlier, replace(last, content=f"{last.content}\n\nAnswer my request from these results.")]


def calls_in_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """The same conversation, with each turn's calls written after its text."""
    turns = []
    for message in messages:
        if message.tool_calls:
            content = f"{message.content}\n{dialect.spell(message.tool_calls)}".lstrip()
            message = replace(message, content=content, tool_calls=())
        turns.append(message)
    return turns


def results_in_text(messages: list[Message]) -> list[Message]:
    """The same conversation, with results in a row as one turn of the user's."""
    turns: list[Message] = []
    names: dict[str | None, str] = {}  # by call id
    for is_result, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = [_tell_result(message, names.get(message.tool_call_id)) for message in run]
            turns.append(Message(role="user", content="\n".join(results)))
            continue
        for message in run:
            names.update((call.id, call.name) for call in message.tool_calls)
            turns.append(message)
    return turns


def _is_about_calls(message: Message) -> bool:
    return message.role == "tool" or bool(message.tool_calls)


def _list_results(run: list[Message]) -> list[str]:
    """A line for each call with its result, and for whatever the assistant said in between."""
    lines: list[str] = []
    waiting: dict[str | None, list[int]] = {}  # by call id, the lines without a result yet, last first
    for message in run:
        if message.role == "tool":
            places = waiting.get(message.tool_call_id or "")
            if places:
                lines[places.pop()] += f" returned: {message.content}"
            else:
                lines.append(_tell_result(message, None))
            continue
        if message.content.strip():
            lines.append(f"You said: {message.content}")
        first = len(lines)
        lines += [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.tool_calls]
        for offset, call in reversed(list(enumerate(message.tool_calls))):
            waiting.setdefault(call.id, []).append(first + offset)
    return lines


def _tell_result(result: Message, name: str | None) -> str:
    name = name or result.extras.get("name")
    subject = f"The function {str(name)[:_MAX_NAME_CHARS]}" if name else "The function"
    return f"{subject} returned: {result.content}"


def _describe(tool: Tool) -> str:
    """A signature, or the whole schema where a signature would leave some of it out."""
    schema = tool.parameters
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    is_simple = (
        schema.keys() <= _SIMPLE_OBJECT_KEYS
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(map(_is_simple_property, properties.values()))
    )
    if not is_simple:
        return f"- {tool.name}: {tool.description} Its arguments: {json.dumps(schema, ensure_ascii=False)}"
    required_names = set(map(str, required))
    parameters = []
    notes = []
    for name, field in properties.items():
        parameters.append(f"{name}: {field['type']}" + ("" if name in required_names else " (optional)"))
        if field.get("description"):
            notes.append(f"{name}: {str(field['description']).removesuffix('.')}.")
    return " ".join([f"- {tool.name}({', '.join(parameters)}): {tool.description}", *notes])


def _is_simple_property(field: Any) -> bool:
    return isinstance(field, dict) and field.keys() <= _SIMPLE_PROPERTY_KEYS and field.get("type") in _SIMPLE_TYPES
