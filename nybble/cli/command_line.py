"""Splits the command line of `nybble serve` into flags and values, in all the spellings that vLLM's parser takes.

Those are underscores for dashes, any unique start of a flag, several values after one flag, and dotted JSON keys.
"""

import contextlib
import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nybble.vllm.rules import negated
from nybble.vllm.table import family_rule
from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_object

Arity = Literal["switch", "one", "several"]

_FLAG = re.compile(r"--|-[A-Za-z]")  # -1 is a value
_TRUTH = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


@dataclass(frozen=True, slots=True)
class Spelling:
    """What a flag as it was written stands for."""

    flag: str  # with dashes, and in full
    arity: Arity | None  # None: the flag is not known
    is_negated: bool = False
    keys: tuple[str, ...] = ()  # what follows it after dots


class Vocabulary:
    """The flags that a command knows."""

    def __init__(self, arities: Mapping[str, Arity], short_flags: Mapping[str, str]) -> None:
        self._short_flags = short_flags
        self._spellings = {flag: Spelling(flag, arity) for flag, arity in arities.items()}
        for flag, arity in arities.items():
            if arity == "switch":
                self._spellings[negated(flag)] = Spelling(flag, arity, is_negated=True)

    def look_up(self, written: str) -> Spelling:
        """The meaning of a flag, given without its value."""
        name, *keys = written.split(".")
        name = self._short_flags.get(name, name.replace("_", "-"))
        longer = [flag for flag in self._spellings if flag.startswith(name)]
        if name not in self._spellings and len(longer) == 1:
            name = longer[0]
        if name in self._spellings:
            known = self._spellings[name]
            return Spelling(known.flag, known.arity, known.is_negated, tuple(keys))
        positive = re.sub("^--no-", "--", name)
        rule = family_rule(positive)
        if rule is not None and rule.is_switch:
            return Spelling(positive, "switch", is_negated=name != positive)
        return Spelling(name, None)

    def unknown(self, flag: str) -> NybbleError:
        """The error for a flag that nothing is known of. Only a slip of the fingers gets a suggestion."""
        name, *value = re.split(r"[\s=]", flag, maxsplit=1)
        if value:  # which is not quoted, since it may be a key
            remedy = f"Write {name}=VALUE or two arguments, and in a config file `{name.lstrip('-')}: VALUE`."
            return NybbleError(f"{name} and its value are written as one word.", remedy)
        similar = difflib.get_close_matches(flag, self._spellings, n=1, cutoff=0.8 if len(flag) < 10 else 0.9)
        remedy = f"Did you mean {similar[0]}?" if similar else "Leave it out. `nybble serve --help` lists the flags."
        return NybbleError(f"No such option: {flag}.", remedy)


def split_arguments(arguments: Iterable[str], vocabulary: Vocabulary) -> tuple[list[str], list[tuple[Spelling, Any]]]:
    """The words that belong to no flag, and each flag with its value: True, a text or a list of texts.

    A flag that lacks its value gets an empty one.
    """
    words = deque(arguments)
    positional: list[str] = []
    flags: list[tuple[Spelling, Any]] = []
    while words:
        word = words.popleft()
        if word == "--":
            return [*positional, *words], flags
        if not _FLAG.match(word):
            positional.append(word)
            continue
        written, has_value, value = word.partition("=")
        spelling = vocabulary.look_up(written)
        flags.append((spelling, value if has_value else _take_value(spelling.arity, words)))
    return positional, flags


def _take_value(arity: Arity | None, words: deque[str]) -> Any:
    if arity == "switch":
        return True
    values = []
    if arity is not None and words and not words[0].startswith("--"):
        values.append(words.popleft())  # the first may begin with a dash, as some keys do
    while arity != "one" and words and not _FLAG.match(words[0]):
        values.append(words.popleft())
    return values if len(values) > 1 else "".join(values)


def switch_position(spelling: Spelling, value: Any) -> bool:
    """Whether a switch is on, given True or a word such as `false`."""
    truth = _TRUTH.get(str(value).lower())
    if truth is None:
        raise NybbleError(f"{spelling.flag} cannot be {value!r}.", "Use true or false.")
    return truth != spelling.is_negated


def with_dotted_value(spelling: Spelling, earlier: Any, value: Any) -> dict[str, Any]:
    """The flag's JSON object with one key set, as by `--hf-overrides.rope_scaling.factor 4`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    whole = {} if earlier is None else parse_object(spelling.flag, earlier, "{}")
    inner = whole
    for key in spelling.keys[:-1]:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    inner[spelling.keys[-1]] = value
    return whole
