"""Tells one quantization from another, without reading the weights."""

import hashlib
from pathlib import Path

from nybble_model import __version__
from nybble_model.storage.folder import ModelFolder, list_files, tokenizer_files


def run_identity(source: ModelFolder, *settings: object) -> str:
    """A hash of all that decides a checkpoint's bytes: nybble's version, the model and the settings."""
    model = source.revision or (str(source.path), _file_stamps(source.path))
    facts = __version__, model, settings
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _file_stamps(folder: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each of the model's own files. A folder has no commit to be known by."""
    names = list_files(folder)
    own = {"config.json", "generation_config.json", *tokenizer_files(names)} & names
    own |= {name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".index.json"))}
    stamps = []
    for name in sorted(own):
        status = (folder / name).stat()
        stamps.append((name, status.st_size, status.st_mtime_ns))
    return stamps
