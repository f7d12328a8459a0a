"""Reads the text files that people write by hand, however their editor saved them."""

import codecs
import contextlib
import json
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def refuse_lfs_pointer(path: Path) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # whoever reads the file reports that better
        if file.read(23) == b"version https://git-lfs":
            raise NybbleError(f"{path} is a Git LFS pointer and not the file.", "Run `git lfs pull` in its folder.")


def read_text(path: Path) -> str:
    """The file's text with plain newlines. It is UTF-8 unless a byte order mark says otherwise."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NybbleError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise NybbleError(f"{path} is not UTF-8 text (see byte {error.start}).", "Save it as UTF-8.") from None
    if "\0" in text:
        raise NybbleError(f"{path} is not UTF-8 text (it holds zero bytes).", "Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    remedy = "Correct the file, or download it again."
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid JSON: {error}.", remedy) from None
    if not isinstance(value, dict):
        raise NybbleError(f"{path} does not hold a JSON object.", remedy)
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
