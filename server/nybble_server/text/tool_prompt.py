"""Writes tools, calls and results into the messages' text, for a chat template that would drop them without a word.

A small model imitates what it sees. Shown JSON schemas it calls a function whatever is asked, and shown its own calls
it repeats them. So functions are listed as signatures, a few examples show when to call and when to answer, and earlier
calls become a list of results under the request that they serve. In the examples the assistant says what it has
learned and what it will do before each call: a model that has not put a result into words guesses the next argument.
"""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from nybble_server.text.conversation import EarlierCall, Json, Message, Tool
from nybble_server.text.dialects.base import Dialect

_MAX_NAME_CHARS = 128  # any number of results may repeat one call's name
_SIMPLE_TYPES = ("string", "integer", "number", "boolean")
_SIMPLE_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}
_SIMPLE_PROPERTY_KEYS = {"type", "description", "title"}


@dataclass(frozen=True, slots=True)
class _Step:
    """One call in an example, with what the assistant says before it."""

    remark: str
    function: str
    arguments: Json
    result: str


def describe_tools(tools: list[Tool], dialect: Dialect) -> str:
    """The part of a system message that offers the tools, where there are no examples."""
    listed = "\n".join(_describe(tool) for tool in tools)
    return (
        "Answer in plain text whenever you can.\n\n"
        f"If you need information that only one of these functions has, you may call it:\n{listed}\n\n"
        f"To call a function, write {dialect.example}"
    )


def explain_calls(dialect: Dialect) -> str:
    """The part of a system message that goes with `examples` and `offer_tools`."""
    return (
        "Answer in plain text whenever you can.\n\n"
        "If you need information that only one of the listed functions has, you may call it.\n\n"
        f"To call a function, write {dialect.example}"
    )


def offer_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """The same turns, with the tools listed at the start, as each example has its own.

    Listed before the examples, they would be too far from the request for a small model to choose among them.
    """
    listed = "\n".join(["Functions:", *map(_describe, tools)])
    if not messages or messages[0].role != "user":
        return [Message(role="user", content=listed), *messages]
    return [replace(messages[0], content=f"{listed}\n\n{messages[0].content}"), *messages[1:]]


def examples(dialect: Dialect) -> list[Message]:
    """Turns that show when to answer at once, when to call, and what to do with a result or an error."""
    car_tools = [
        _example_tool("get_owner", "Get the name of a car's owner.", car="string"),
        _example_tool("get_age", "Get a person's age.", person="string"),
    ]
    art_tools = [
        _example_tool("get_height", "Get a person's height.", person="string"),
        _example_tool("get_painter", "Get the name of a painting's painter.", painting="string"),
    ]
    ticket_author = _example_tool("ticket_author", "Get a ticket's author.", ticket="integer")
    ticket_status = _example_tool("ticket_status", "Get a ticket's status.", ticket="integer")
    age_steps = [
        _Step("First I will get the owner of the blue car.", "get_owner", {"car": "blue car"}, "Sam"),
        _Step("The owner is Sam. Next I will get the age of Sam.", "get_age", {"person": "Sam"}, '{"age": 41}'),
    ]
    painting = '{"painter": "Ada Voss", "year": 1990}'
    height_remark = "The painter is Ada Voss. Next I will get the height of Ada Voss."
    height_steps = [
        _Step("First I will get the painter of Blue Hill.", "get_painter", {"painting": "Blue Hill"}, painting),
        _Step(height_remark, "get_height", {"person": "Ada Voss"}, "171 cm"),
    ]
    status_steps = [
        _Step("I will get the status of ticket 12.", "ticket_status", {"ticket": 12}, '{"status": "closed"}')
    ]

    mail_tools = [
        _example_tool("count_mails", "Count the mails in a folder.", folder="string"),
        _example_tool("find_mail", "Get a mail's folder and sender.", subject="string"),
    ]
    retry_remark = "That failed, so first I will get the folder of Invoice with another function."
    mail_steps = [
        _Step("I will count the mails.", "count_mails", {"folder": "Invoice"}, "Error: no such folder"),
        _Step(retry_remark, "find_mail", {"subject": "Invoice"}, '{"folder": "Bills", "sender": "Lu"}'),
        _Step("The folder is Bills. Next I will count its mails.", "count_mails", {"folder": "Bills"}, "19"),
    ]

    def show(tools: list[Tool], request: str, steps: list[_Step], answer: str) -> list[Message]:
        """An exchange for each call, and one for the answer."""
        history = offer_tools([Message(role="user", content=request)], tools)
        turns = []
        for step in steps:
            call = EarlierCall(id=step.function, name=step.function, arguments=step.arguments)
            calling = Message(role="assistant", content=step.remark, tool_calls=[call])
            turns += [*fold_calls(history), *calls_in_text([calling], dialect)]
            history += [calling, Message(role="tool", content=step.result, tool_call_id=call.id)]
        return [*turns, *fold_calls(history), Message(role="assistant", content=answer)]

    age_request = "Find the owner of the blue car, then tell me the owner's age."
    return [
        *show(car_tools, "Who discovered penicillin?", [], "Alexander Fleming discovered penicillin."),
        *show(car_tools, age_request, age_steps, "The owner, Sam, is 41 years old."),
        *show(art_tools, "How tall is the painter of Blue Hill?", height_steps, "The painter is 171 cm tall."),
        *show(mail_tools, "How many mails are in the Invoice mail's folder?", mail_steps, "There are 19 mails in it."),
        *show([ticket_author, ticket_status], "What is the status of ticket 12?", status_steps, "Ticket 12 is closed."),
        *show([ticket_status, ticket_author], "What is the largest ocean?", [], "The Pacific is the largest ocean."),
    ]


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
    lines = _list_results(_last_calls(messages))
    return bool(lines) and messages[-1].role == "tool" and lines[-1] in lines[:-1]


def ask_for_answer(messages: list[Message]) -> list[Message]:
    """Fold the calls of a conversation that ends with results, and ask for the answer that they give.

    The remarks beside those last calls are left out, or the model would copy them in place of an answer.
    """
    run = _last_calls(messages)
    without_remarks = [replace(message, content="") if message.tool_calls else message for message in run]
    *earlier, last = fold_calls(messages[: len(messages) - len(run)] + without_remarks)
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


def _example_tool(name: str, description: str, **types: str) -> Tool:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"properties": properties, "required": list(properties)}
    return Tool(name=name, description=description, parameters=parameters, strict=False)


def _is_about_calls(message: Message) -> bool:
    return message.role == "tool" or bool(message.tool_calls)


def _last_calls(messages: list[Message]) -> list[Message]:
    """The calls and results that a conversation ends with."""
    return list(itertools.takewhile(_is_about_calls, reversed(messages)))[::-1]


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


def is_flat(tool: Tool) -> bool:
    """Whether a signature says all that the tool's schema does."""
    schema = tool.parameters
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    return (
        schema.keys() <= _SIMPLE_OBJECT_KEYS
        and schema.get("type", "object") == "object"
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and all(map(_is_simple_property, properties.values()))
    )


def _describe(tool: Tool) -> str:
    """A signature, or the whole schema where a signature would leave some of it out."""
    schema = tool.parameters
    if not is_flat(tool):
        return f"- {tool.name}: {tool.description} Its arguments: {json.dumps(schema, ensure_ascii=False)}"
    required_names = set(schema.get("required", []))
    parameters = []
    notes = []
    for name, field in schema.get("properties", {}).items():
        parameters.append(f"{name}: {field['type']}" + ("" if name in required_names else " (optional)"))
        if field.get("description"):
            notes.append(f"{name}: {str(field['description']).removesuffix('.')}.")
    return " ".join([f"- {tool.name}({', '.join(parameters)}): {tool.description}", *notes])


def _is_simple_property(field: Any) -> bool:
    return isinstance(field, dict) and field.keys() <= _SIMPLE_PROPERTY_KEYS and field.get("type") in _SIMPLE_TYPES
