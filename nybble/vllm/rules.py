"""The kinds of thing that can become of one of vLLM's options.

A value is a flag's text, or what YAML or Python gave. A switch's is always a bool.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from nybble_model.errors import NybbleError


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What an accepted option comes to: settings of nybble's own, and a line for the log."""

    settings: dict[str, Any] = field(default_factory=dict)
    note: str | None = None
    quantization: object = None  # a format that the checkpoint must have, which is checked once the model is known


@dataclass(frozen=True, slots=True)
class Rule:
    """How to take one option. `apply` gets its flag and its value, and raises NybbleError to refuse them."""

    apply: Callable[[str, Any], Outcome]
    is_switch: bool = False


def already(flag: str, fact: str) -> Outcome:
    """The outcome of an option that asks for what holds anyway."""
    return Outcome(note=f"{flag} changes nothing: {fact}.")


def unsupported(what: str, instead: str) -> NybbleError:
    """The error for an option, or one value of it, that nybble cannot honour."""
    return NybbleError(f"{what} is not supported.", instead)


def negated(flag: str) -> str:
    """The --no- form of a switch."""
    return f"--no-{flag.removeprefix('--')}"


def always_on(fact: str, instead: str = "Leave it out.") -> Rule:
    """A switch for something that nybble always does."""

    def apply(flag: str, is_on: bool) -> Outcome:
        if not is_on:
            raise NybbleError(f"{negated(flag)} is not supported: {fact}.", instead)
        return already(flag, fact)

    return Rule(apply, is_switch=True)


def always_off(instead: str) -> Rule:
    """A switch for something that nybble never does."""

    def apply(flag: str, is_on: bool) -> Outcome:
        if is_on:
            raise unsupported(flag, instead)
        return already(negated(flag), "it is off")

    return Rule(apply, is_switch=True)


def either_way(fact: str) -> Rule:
    """A switch whose off position is only vLLM's default, and asks for nothing."""
    return Rule(lambda flag, is_on: already(flag if is_on else negated(flag), fact), is_switch=True)


def any_value(fact: str) -> Rule:
    """An upper bound on something of which nybble uses none."""
    return Rule(lambda flag, _: already(flag, fact))


def only(values: Collection[object], fact: str, instead: str = "Leave it out.") -> Rule:
    """An option of which these values describe what nybble does. Any other is refused."""

    def apply(flag: str, value: Any) -> Outcome:
        if str(value).lower().removesuffix(".0") not in map(str, values):
            raise NybbleError(f"{flag} {value} is not supported: {fact}.", instead)
        return already(f"{flag} {value}", fact)

    return Rule(apply)


def refused(instead: str) -> Rule:
    """An option that is refused with any value. The value is not quoted, since it may be a secret."""

    def apply(flag: str, _: Any) -> Outcome:
        raise unsupported(flag, instead)

    return Rule(apply)


def renamed(name: str) -> Rule:
    """An option that nybble has under another name."""
    return Rule(lambda _, value: Outcome(settings={name: value}))


def opposite_of(name: str) -> Rule:
    """A switch that turns one of nybble's off."""
    return Rule(lambda _, is_on: Outcome(settings={name: not is_on}), is_switch=True)
