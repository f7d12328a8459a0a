"""An adapter's two files, read once into memory. What is checked, hashed and used is then one and the same."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import free_memory_bytes
from nybble_model.storage.companions import MODULES_FILE, list_model_files
from nybble_model.storage.file_errors import reading
from nybble_model.storage.folder import ADAPTER_CONFIG, weight_candidates

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in the order in which PEFT looks for them

_NUM_COPIES = 4  # of its weights that are in memory while an adapter is loaded


class NoAdapterError(NybbleError):
    """There is no adapter at a path, or under a name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterFiles:
    """The contents of an adapter's folder."""

    source: str  # what errors call it
    config: bytes
    weights: bytes
    is_pickle: bool
    key: str  # a digest of both files


def weight_file(available: Collection[str]) -> str | None:
    """Which of a folder's files holds an adapter's weights."""
    return next((name for name in WEIGHT_FILES if name in available), None)


def holds_base(available: Collection[str]) -> bool:
    """Whether a folder with these files holds a whole model too."""
    weights = [name for name in weight_candidates(available) if name.startswith(("model", "pytorch_model", "nybble"))]
    return "config.json" in available and bool(weights)


def read_files(folder: Path, source: str, root: Path | None = None) -> AdapterFiles:
    """The adapter in a folder. With `root`, the folder is relative to that, and no file outside it is opened."""
    if root is not None:
        root = root.resolve()
        folder = _inside(root, root / folder, source)
    found = [name for name in (ADAPTER_CONFIG, *WEIGHT_FILES) if os.path.lexists(folder / name)]
    weights_name = weight_file(found)
    if ADAPTER_CONFIG not in found or weights_name is None:
        missing = WEIGHT_FILES[0] if ADAPTER_CONFIG in found else ADAPTER_CONFIG
        raise NoAdapterError(
            f"There is no {missing} in {source}.", "Give the folder that PEFT's save_pretrained wrote."
        )
    if os.path.lexists(folder / MODULES_FILE) and not holds_base(list_model_files(folder)):
        raise NybbleError(
            f"The adapter {source} has sentence-transformers modules of its own ({MODULES_FILE}), "
            "and only the base model's are followed.",
            f"Merge it and save it with that library. To pool as the base does, remove the adapter's {MODULES_FILE}.",
        )
    config, weights = (_read(folder / name, source, root) for name in (ADAPTER_CONFIG, weights_name))
    digest = hashlib.sha256(hashlib.sha256(config).digest())
    digest.update(weights)
    is_pickle = weights_name.endswith(".bin")
    return AdapterFiles(source=source, config=config, weights=weights, is_pickle=is_pickle, key=digest.hexdigest())


def _inside(root: Path, path: Path, source: str) -> Path:
    """The path with its links and its .. resolved. The error is the same whether or not anything is there."""
    with contextlib.suppress(OSError, ValueError):
        resolved = Path(os.path.realpath(path))
        if resolved.is_relative_to(root):
            return resolved
    cause = f"{source} leads outside the folder of --runtime-lora-dir."
    raise NybbleError(cause, "Copy the adapter into that folder, without links, and give its path there.")


def _read(path: Path, source: str, root: Path | None) -> bytes:
    flags = os.O_RDONLY | os.O_NONBLOCK  # or opening a pipe would wait for its writer
    with reading(path), contextlib.ExitStack() as stack:
        descriptor = os.open(path, flags) if root is None else _open_beneath(root, _inside(root, path, source), flags)
        stack.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NybbleError(f"The {path.name} of {source} is not a file.", "Copy the adapter again.")
        if _NUM_COPIES * status.st_size > free_memory_bytes():
            cause = f"The {path.name} of {source} has {format_bytes(status.st_size)}, too much for the free memory."
            raise NybbleError(cause, "Unload other adapters, or free some memory.")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)


def _open_beneath(root: Path, resolved: Path, flags: int) -> int:
    """Open a resolved path part by part. A link that has appeared on the way since it was resolved is an error."""
    descriptor = os.open(root, flags)
    for part in resolved.relative_to(root).parts:
        parent = descriptor
        try:
            descriptor = os.open(part, flags | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
