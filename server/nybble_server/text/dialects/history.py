"""Rewrites earlier calls and results for the templates that tie each result to a call."""

from dataclasses import replace

from nybble_server.text.conversation import REASONING_FIELDS, Message


def with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each turn with the results that follow its calls. A result that follows none becomes a turn of the user's."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            turns.append((message, []))
        elif turns and turns[-1][0].tool_calls:
            turns[-1][1].append(message)
        else:
            turns.append((Message(role="user", content=f"A function returned: {message.content}"), []))
    return turns


def text_as_reasoning(message: Message) -> Message:
    """The turn with its text at the end of its reasoning, for a template that has no place for text before a call."""
    thoughts = [message.extras[name] for name in REASONING_FIELDS if message.extras.get(name)]
    texts = [text for text in (*map(str, thoughts[:1]), message.content) if text.strip()]
    extras = {name: value for name, value in message.extras.items() if name not in REASONING_FIELDS}
    if texts:
        extras["reasoning"] = "\n\n".join(texts)
    return replace(message, content="", extras=extras)
