"""Checks the arguments of `LLM`'s calls, as the HTTP API's schemas check a request.

Nothing of a wrong type may reach the engine, where it would fail a step that other calls share.
"""

import dataclasses
import json
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from nybble_model.errors import NybbleError, first_line
from nybble_model.settings import UnknownKeywordError, check_keywords
from nybble_server.text.embedding_inputs import EmbeddingOptions
from nybble_server.text.request_builder import GenerationOptions

_TYPES = {field.name: field.type for field in dataclasses.fields(GenerationOptions)}
_EMBEDDING_TYPES = {field.name: field.type for field in dataclasses.fields(EmbeddingOptions)}
_REMEDIES = {
    "logprobs": "Give the number of alternatives to report, or 0 for only the chosen token's.",
    "prompt_logprobs": "Give the number of alternatives to report, or 0 for only the prompt's own tokens.",
    "tools": 'Give a list of {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}.',
    "response_format": 'Give a dict, such as {"type": "json_schema", "json_schema": {"schema": ...}}.',
    "template": "Give a dict of the template's variables. For another template, use LLM(chat_template=FILE).",
}


def parse_options(
    method_name: str, keywords: Mapping[str, Any], own_keywords: Collection[str] = ()
) -> GenerationOptions:
    """The options of one call. None means unset. `own_keywords` are the method's others, for suggestions.

    `model` is left to the caller.
    """
    if "stream" in keywords:
        raise UnknownKeywordError(
            f"LLM.{method_name}() takes no stream.", "Use stream_generate or stream_chat to stream."
        )
    check_keywords(f"LLM.{method_name}", keywords, [*_TYPES, "model", *own_keywords])
    given = _checked(keywords, _TYPES)
    if given.get("n", 1) != 1:
        raise NybbleError(
            "n can only be 1: the Python API gives one completion for each prompt.", "Repeat the prompt in a list."
        )
    return GenerationOptions(**given)


def parse_embedding_options(keywords: Mapping[str, Any]) -> EmbeddingOptions:
    """The options of `embed`. `model` is left to the caller."""
    check_keywords("LLM.embed", keywords, [*_EMBEDDING_TYPES, "model"])
    return EmbeddingOptions(**_checked(keywords, _EMBEDDING_TYPES))


def parse_stream_options(
    method_name: str, keywords: Mapping[str, Any], own_keywords: Collection[str] = ()
) -> GenerationOptions:
    """The options of a call that yields only text."""
    for name in ("tools", "logprobs", "prompt_logprobs"):
        if keywords.get(name) is not None:
            remedy = f"Use {method_name.removeprefix('stream_')}."
            raise NybbleError(f"{method_name} yields only text, so it takes no {name}.", remedy)
    return parse_options(method_name, keywords, own_keywords)


def parse_chat_keywords(
    *,
    reasoning_effort: object,
    template: object,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: object = None,
) -> dict[str, Any]:
    """A chat's own keywords, as those of `Conversation.from_openai`."""
    tool_list = check_type("tools", tools, list[dict[str, Any]] | None) or []
    variables = check_type("template", template, dict[str, Any] | None) or {}
    if tool_list and "tools" in variables:
        raise NybbleError("tools is given twice: as a keyword and in template.", "Keep the keyword.")
    try:
        json.dumps(variables)  # as they will be sent to the template's process
    except TypeError as error:
        raise NybbleError(f"template has a wrong value: {error}.", "Use JSON's types.") from None
    return {
        "tools": tool_list,
        "tool_choice": "auto" if tool_choice is None else check_type("tool_choice", tool_choice, str | dict[str, Any]),
        "parallel_tool_calls": check_type("parallel_tool_calls", parallel_tool_calls, bool | None),
        "reasoning_effort": check_type("reasoning_effort", reasoning_effort, str | None),
        "template_variables": variables,
    }


def check_type(name: str, value: object, expected: Any) -> Any:
    """The value in Python's own types. Raises NybbleError unless it is of the expected one."""
    try:
        return msgspec.convert(_plain(value), expected, str_keys=True)  # OpenAI writes logit_bias's ids as text
    except (ValueError, TypeError, RuntimeError, msgspec.ValidationError) as error:  # `tolist` may raise any
        remedy = _REMEDIES.get(name, f"{first_line(error).partition(' - at ')[0]}.")
        raise NybbleError(f"{name} cannot be {reprlib.repr(value)}.", remedy) from None


def _checked(keywords: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are set and have one of these types."""
    return {
        name: check_type(name, value, types[name])
        for name, value in keywords.items()
        if value is not None and name in types
    }


def _plain(value: Any) -> Any:
    """The value with NumPy's and torch's numbers and arrays as numbers and lists."""
    if type(value) in (int, float, bool) or isinstance(value, bytes | bytearray):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):  # an object of the OpenAI client
        return value.model_dump()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    return value
