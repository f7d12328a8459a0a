"""Errors that are the user's to fix. They are shown without a traceback."""

import os
from collections.abc import Collection


class NybbleError(Exception):
    """A mistake in the settings or the input. `cause` and `remedy` are whole sentences."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)  # both in args, so that it survives pickling
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def check_choice(flag: str, value: object, choices: Collection[object]) -> None:
    """Raise NybbleError unless a flag's value is one of the choices."""
    if value not in choices:
        raise NybbleError(f"{flag} cannot be {value!r}.", f"Use one of: {', '.join(map(str, choices))}.")


def check_positive(flag: str, value: int | None) -> None:
    """Raise NybbleError unless a flag's value is None or a whole number above 0."""
    if value is not None and (not isinstance(value, int) or value < 1):
        raise NybbleError(f"{flag} cannot be {value!r}.", "Use a whole number, 1 or more.")


def check_path(name: str, value: object) -> str:
    """The text of an argument that must be a path or a name. An empty one would stand for the working folder."""
    if not isinstance(value, str | os.PathLike):
        raise NybbleError(f"{name} cannot be {value!r}.", "Give a str or a Path.")
    if not os.fsdecode(value).strip():
        raise NybbleError(f"{name} is empty.", "Give it a value.")
    return os.fsdecode(value)


def damaged(module: str, reason: str) -> NybbleError:
    """The error for a module whose stored tensors cannot be right."""
    return NybbleError(f"The layer {module} is damaged: {reason}.", "Download, copy or quantize the model again.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside ours."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")


def format_bytes(nbytes: float) -> str:
    """A size in decimal MB or GB."""
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
