"""Turns the system's errors into ones that say which file could not be read, or written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from nybble_model.errors import NybbleError, first_line


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A block that reads `path`, and writes nothing."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror or first_line(error)}."
        raise NybbleError(cause, "Check its permissions and the storage that holds it.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A block that writes `path`. What it reads, it reads in a block of `reading`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = f"Cannot write {path}: {first_line(error)}."
        raise NybbleError(cause, "Check the free space and the permissions there.") from None


def changed_while_read(path: Path) -> NybbleError:
    """The error for a model's file that was replaced or rewritten after the model was opened."""
    return NybbleError(
        f"{path} changed while it was being read, so the result would be a mixture of two models.",
        "Try again when nothing writes to that folder.",
    )
