"""Converters for settings that take more than one spelling, most of them because vLLM does."""

import contextlib
import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, check_path

_COUNT = re.compile(r"([+-]?[0-9_]{1,30}(?:\.[0-9]{1,30})?)([kmgtKMGT]?)")


def parse_count(flag: str, value: Any) -> Any:
    """A whole number that may have vLLM's suffixes: k, m, g and t are powers of 1000, and K, M, G and T of 1024.

    What is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    if match := _COUNT.fullmatch(value.strip()):
        digits, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
        with contextlib.suppress(ValueError, ArithmeticError):
            number = Decimal(digits) if suffix.islower() else int(digits)
            return int(number * base**power)
    remedy = "Write a whole number, such as 4096, 32k or 1.5m (powers of 1000), or 32K or 4G (powers of 1024)."
    raise NybbleError(f"{flag} cannot be {reprlib.repr(value)}.", remedy)


def parse_path(flag: str, value: object) -> Path:
    """A path with its ~ expanded, which no shell does in a config file or after `--flag=`."""
    return Path(os.path.expanduser(check_path(flag, value)))  # noqa: PTH111 (Path's raises for an unknown user)


def parse_words(flag: str, value: object) -> tuple[str, ...]:
    """One text or several, each once. The error does not quote them, since they may be keys."""
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise NybbleError(f"{flag} is neither a text nor a list of texts.", "Give one or more words.")
    return tuple(dict.fromkeys(words))


def parse_list(value: str | Iterable[object]) -> list[str]:
    """The items of a JSON list, or of a text with commas between them."""
    if isinstance(value, Mapping):
        raise TypeError("a mapping is no list")
    items = value
    if isinstance(value, str):
        items = value.split(",")
        if value.lstrip().startswith("["):
            with contextlib.suppress(ValueError, RecursionError):
                items = json.loads(value)
    return [str(item).strip() for item in items]


def parse_object(flag: str, value: object, example: str) -> dict[str, Any]:
    """The object in a JSON text, or a copy of a mapping that holds only what JSON can."""
    remedy = f"Give a JSON object, such as '{example}'."
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value) if isinstance(value, Mapping) else value)
        fields = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise NybbleError(f"{flag} is not valid JSON: {error}.", remedy) from None
    if not isinstance(fields, dict):
        raise NybbleError(f"{flag} cannot be {reprlib.repr(fields)}.", remedy)
    return fields
