"""Which files are GGUF files, which of them a tag such as Q4_K_M means, and which parts a split model has."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from nybble_model.errors import NybbleError

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<ending>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-")  # a vision tower, calibration statistics, a draft head
_DEFAULT_TAGS = ("Q4_K_M", "Q4_0")  # llama.cpp's
_MOST_LISTED = 12


def is_gguf(path: Path) -> bool:
    """Whether a path is a GGUF file, by its ending or, as Ollama's have none, by its first bytes."""
    with contextlib.suppress(OSError):
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return False


def part_names(name: str) -> list[str]:
    """All the files, in order, of the model that this one is a part of. One that is not split has only itself."""
    match = _PART.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['ending']}" for number in numbers]


def model_files(available: Collection[str]) -> list[str]:
    """The first file of each GGUF model among these."""
    names = (name for name in available if name.lower().endswith(".gguf"))
    return sorted({part_names(name)[0] for name in names if not _NOT_A_MODEL.search(PurePosixPath(name).name.lower())})


def choose_model(available: Collection[str], tag: str | None, place: str) -> str:
    """The first file of the model that a tag means. `place` is the folder or the repository, for errors."""
    models = model_files(available)
    if not models:
        raise NybbleError(f"{place} has no GGUF model, so it has none tagged {tag}.", f"Leave out :{tag}.")
    for wanted in _DEFAULT_TAGS if tag is None else (tag,):
        # Bounded on both sides, or F16 would find BF16, and Q4_K would find Q4_K_M.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}([.-]|$)", re.IGNORECASE)
        matches = [name for name in models if pattern.search(name)]
        if matches:
            return min(matches, key=lambda name: len(_without_part(name)))  # Q4_K_M before UD-Q4_K_M
    if tag is None and len(models) == 1:
        return models[0]
    listed = ", ".join(models[:_MOST_LISTED]) + (", ..." if len(models) > _MOST_LISTED else "")
    fault = "several GGUF models" if tag is None else f"no GGUF model tagged {tag}"
    raise NybbleError(f"{place} has {fault}. It has: {listed}.", f"Choose one by a part of its name, as {place}:TAG.")


def _without_part(name: str) -> str:
    match = _PART.fullmatch(name)
    return PurePosixPath(name if match is None else match["stem"] + match["ending"]).name
