"""Errors that are the user's to fix. They are shown without a traceback."""

from collections.abc import Collection


class NybbleError(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)  # both in args, so that it survives pickling
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def check_choice(flag: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise NybbleError(f"{flag} cannot be {value!r}.", f"Use one of: {', '.join(map(str, choices))}.")


def check_positive(flag: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise NybbleError(f"{flag} cannot be {value!r}.", "Use a whole number, 1 or more.")


def damaged(module: str, reason: str) -> NybbleError:
    return NybbleError(f"The layer {module} is damaged: {reason}.", "Download, copy or quantize the model again.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def format_bytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
