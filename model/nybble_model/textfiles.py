"""Reads the text files that people write by hand, however their editor saved them."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError

_LFS_POINTER = b"version https://git-lfs"
_CORRECT_IT = "Correct the file, or download it again."


def refuse_lfs_pointer(path: Path) -> None:
    """Raise NybbleError if a file is the stub that a clone without Git LFS has in place of a large file."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # whoever reads the file reports that better
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise NybbleError(f"{path} is a Git LFS pointer and not the file.", "Run `git lfs pull` in its folder.")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with plain newlines and no byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NybbleError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    try:
        # detect_encoding tells the Unicode forms apart by their first bytes, and never guesses at a code page.
        text = io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise NybbleError(f"{path} is not UTF-8 text (see byte {error.start}).", "Save it as UTF-8.") from None
    if "\0" in text:
        raise NybbleError(f"{path} is not UTF-8 text (it holds zero bytes).", "Save it as UTF-8.")
    return text


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    refuse_lfs_pointer(path)
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid JSON: {error}.", _CORRECT_IT) from None


def read_json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, such as a config.json."""
    value = read_json(path)
    if not isinstance(value, dict):
        raise NybbleError(f"{path} does not hold a JSON object.", _CORRECT_IT)
    return value


def write_json(path: Path, value: object) -> None:
    """Write a value as indented JSON."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
