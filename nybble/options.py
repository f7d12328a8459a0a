"""Checks the arguments of `LLM`'s calls, as the HTTP API's schemas check a request.

Nothing of a wrong type may reach the engine, where it would fail a step that other calls share.
"""

import dataclasses
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.settings import check_keywords
from nybble_server.text.request_builder import GenerationOptions

_TYPES = {field.name: field.type for field in dataclasses.fields(GenerationOptions)}
_REMEDIES = {"logprobs": "Give the number of alternatives to report, or 0 for only the chosen token's."}

Prompt = str | list[int]


def parse_options(
    method_name: str, keywords: Mapping[str, Any], own_keywords: Collection[str] = ()
) -> GenerationOptions:
    """The options of one call. None means unset. `own_keywords` are the method's others, for suggestions."""
    check_keywords(f"LLM.{method_name}", keywords, [*_TYPES, *own_keywords])
    given = {name: check_type(name, value, _TYPES[name]) for name, value in keywords.items() if value is not None}
    if given.get("n", 1) != 1:
        raise NybbleError("The Python API gives one completion for each prompt.", "Repeat the prompt in a list.")
    return GenerationOptions(**given)


def parse_prompts(prompt: object) -> tuple[list[Prompt], bool]:
    """The prompts in the argument of `generate`, and whether it was a single one."""
    plain = _plain(prompt)
    is_batch = isinstance(plain, list) and bool(plain) and isinstance(plain[0], str | list)
    prompts: list[Prompt] = check_type("prompt", plain if is_batch else [plain], list[Prompt])
    return prompts, not is_batch


def check_type(name: str, value: object, expected: Any) -> Any:
    """The value in Python's own types. Raises NybbleError unless it is of the expected one."""
    try:
        return msgspec.convert(_plain(value), expected, str_keys=True)  # OpenAI writes logit_bias's ids as text
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        remedy = _REMEDIES.get(name, f"{str(error).partition(' - at ')[0]}.")
        raise NybbleError(f"{name} cannot be {reprlib.repr(value)}.", remedy) from None


def _plain(value: Any) -> Any:
    """The value with NumPy's and torch's numbers and arrays as numbers and lists."""
    if type(value) in (int, float, bool) or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    return value
