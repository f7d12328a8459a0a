"""Finds the model that a checkpoint was made from. A checkpoint names no local path, so the cache remembers it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from nybble_kernels.cache import cache_root
from nybble_model.errors import NybbleError
from nybble_model.storage.content import ModelContent
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.manifest import SourceRecord


def remember_place(digest: str, folder: Path) -> None:
    """Note where the model with that digest is. Without a cache, `eval` will need --against."""
    with contextlib.suppress(OSError):
        note = _note_of(digest)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(folder))


def find_original(checkpoint: Path, source: SourceRecord) -> tuple[Path, ModelContent]:
    """The folder that holds what `source` records. Raises NybbleError if there is none."""
    if source.in_memory:
        cause = f"The checkpoint was made from {source.model} as it was in memory, which no folder is known to hold."
        raise NybbleError(cause, "Give that model with --against.")
    cause = f"The checkpoint's source, {source.model}, is not here."
    for folder in _places(checkpoint, source):
        if not os.path.isfile(folder / "config.json"):  # noqa: PTH113 (Path's raises for a folder that we may not read)
            continue
        try:
            content = ModelContent(folder)
            if source.digest in (None, content.digest):
                return folder, content
            cause = f"The model in {folder} is not the one that the checkpoint was made from."
        except NybbleError as error:
            cause = error.cause
    raise NybbleError(cause, "Give its place with --against.")


def _places(checkpoint: Path, source: SourceRecord) -> Iterator[Path]:
    """Where to look. With a digest to check, guessing is safe."""
    if source.revision is not None:
        yield resolve_model(source.model, source.revision).path
    elif source.digest is None:
        if Path(source.model).is_absolute():
            yield Path(source.model)
    else:
        with contextlib.suppress(OSError):
            yield Path(os.fsdecode(_note_of(source.digest).read_bytes()))
        yield checkpoint.parent / source.model
        yield Path(source.model).absolute()


def _note_of(digest: str) -> Path:
    return cache_root() / f"sources-{os.getuid()}" / digest.removeprefix("sha256:")
