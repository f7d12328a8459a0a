"""Checks a value from Python against the type that its setting declares.

The rules are stricter than `isinstance` where Python's would hide a mistake: a bool is not a number.
"""

import numbers
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nybble_model.errors import NybbleError

_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a str", Path: "a Path"}


def check_declared_type(name: str, value: object, declared: Any) -> None:
    """Raise NybbleError, naming the argument, unless the value is of the declared type."""
    if not _matches(value, declared):
        remedy = f"Give {_describe(declared)}, not a value of type {type(value).__name__}."
        raise NybbleError(f"{name} cannot be {reprlib.repr(value)}.", remedy)


def plain_scalar(value: Any) -> Any:
    """A scalar of NumPy or torch as Python's own number, bool or str. Any other value is returned as it is."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    return value


def _matches(value: object, declared: Any) -> bool:
    origin, arguments = get_origin(declared), get_args(declared)
    if origin in (Union, UnionType):
        return any(_matches(value, option) for option in arguments)
    if origin is Literal:
        return any(_matches(value, type(choice)) for choice in arguments)  # the setting checks which one it is
    if origin is not None:
        return isinstance(value, origin) and _items_match(value, origin, arguments)
    if declared in (int, float):
        kind = numbers.Integral if declared is int else numbers.Real
        return isinstance(value, kind) and not isinstance(value, bool)
    if declared is Any or not isinstance(declared, type):  # a name in quotes is left to the setting's own check
        return True
    return isinstance(value, declared)


def _items_match(container: object, origin: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether each item has the container's item type. An iterator is not looked into, as that would use it up."""
    has_one_item_type = arguments[1:] == (...,) if origin is tuple else len(arguments) == 1
    if not has_one_item_type or not isinstance(container, Collection):
        return True
    return all(_matches(item, arguments[0]) for item in container)


def _describe(declared: Any) -> str:
    origin, arguments = get_origin(declared), get_args(declared)
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in arguments if option is not NoneType)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin in (dict, Mapping):
        return "a dict"
    if origin in (list, tuple, frozenset):
        return f"a list in which each item is {_describe(arguments[0])}"
    return _WORDS.get(declared, f"a {getattr(declared, '__name__', declared)}")
