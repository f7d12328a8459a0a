"""Writes a model folder so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.folder import MANIFEST, list_files, tokenizer_files
from nybble_model.storage.tensor_store import checksum
from nybble_model.textfiles import write_json

_STAGING = ".nybble-partial"
_LOCK = ".lock"
_MOVING = "moving.txt"  # lists the files that are being moved into an existing folder
_PUBLISHED_LAST = ("config.json", MANIFEST)  # no reader opens a folder without them


class OutputTakenError(NybbleError):
    """The output folder already holds something, or another process is writing it."""


@contextlib.contextmanager
def staged_folder(output: Path, *, journal: str | None = None) -> Iterator[Path]:
    """A hidden folder whose files become `output`, which must be absent or empty, if the block succeeds.

    It starts empty and is removed on failure. With the name of a `journal`, a file that is not published, it
    starts with what the last attempt left, and outlives an interruption or a full disk.
    """
    # An existing folder may be a mount point, which a rename cannot replace.
    in_place = output.is_dir()
    staging = output / _STAGING if in_place else output.with_name(f".{output.name}{_STAGING}")
    resumable = journal is not None
    if not staging.exists():  # so that no lock file is put in a folder that is in use
        _refuse_used_output(output, moved=set())
    try:
        with _locked(staging, output):
            _refuse_used_output(output, moved=_half_published(staging, output))  # the last holder may have finished
            _prepare(staging, output, resumable=resumable)
            keep = resumable
            try:
                yield staging
                _publish(staging, output, in_place, journal)
                keep = False
            except NybbleError:
                keep = False
                raise
            finally:
                if not keep or not list_files(staging):
                    shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        remedy = "Check the free space and the permissions there."
        if resumable:
            remedy += " The same command then resumes."
        raise NybbleError(f"Cannot write {output}: {first_line(error)}.", remedy) from None


def _refuse_used_output(output: Path, *, moved: set[str]) -> None:
    if not output.exists():
        return
    harmless = {_STAGING, _STAGING + _LOCK, "lost+found", *moved}
    if not output.is_dir() or list_files(output) - harmless:
        cause = f"{output} already exists and is not an empty folder."
        raise OutputTakenError(cause, "Remove it, or choose another -o.")


def _half_published(staging: Path, output: Path) -> set[str]:
    """The files that a run had already moved into `output` when it was killed. It needs the lock."""
    if not (staging / _MOVING).is_file() or list_files(staging).isdisjoint(_PUBLISHED_LAST):
        return set()
    return set((staging / _MOVING).read_text().splitlines()) & list_files(output)


@contextlib.contextmanager
def _locked(staging: Path, output: Path) -> Iterator[None]:
    """Keep other processes out of the staging folder, with a lock file beside it."""
    path = staging.with_name(staging.name + _LOCK)
    try:
        held = filelock.FileLock(path).acquire(blocking=False)  # it also makes the folders above
    except filelock.Timeout:
        raise OutputTakenError(f"Another process is writing {output}.", "Wait, or choose another -o.") from None
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)  # while it is held, so that nobody else has locked the file that goes


def _prepare(staging: Path, output: Path, *, resumable: bool) -> None:
    """Make the staging folder, with all that the last attempt wrote if `resumable`, and otherwise empty."""
    staging.mkdir(exist_ok=True)
    for name in _half_published(staging, output):
        (output / name).rename(staging / name)
    if not resumable:
        for stale in staging.iterdir():
            stale.unlink()


def _publish(staging: Path, output: Path, in_place: bool, journal: str | None) -> None:
    names = list_files(staging) - {journal}
    for name in names:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    if not in_place:
        staging.rename(output)
        if journal:
            (output / journal).unlink()
        return
    first = sorted(names.difference(_PUBLISHED_LAST))
    last = [name for name in _PUBLISHED_LAST if name in names]
    (staging / _MOVING).write_text("\n".join(first + last))
    for name in first + last:
        (staging / name).rename(output / name)


class ShardWriter:
    """Fills a folder with safetensors shards, one at a time."""

    def __init__(self, folder: Path, num_shards: int) -> None:
        self._folder = folder
        self._names = iter(f"model-{number:05}-of-{num_shards:05}.safetensors" for number in range(1, num_shards + 1))
        self._weight_map: dict[str, str] = {}
        self._nbytes = 0
        self.checksums: dict[str, str] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Write the next shard, and return its name."""
        path = self._folder / next(self._names)
        # Copies, because safetensors refuses tensors that share memory.
        tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        draft = path.with_suffix(".draft")
        save_file(tensors, draft, metadata={"format": "pt"})
        draft.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
        draft.replace(path)
        self._weight_map |= dict.fromkeys(tensors, path.name)
        self._nbytes += sum(tensor.nbytes for tensor in tensors.values())
        self.checksums |= {name: checksum([tensor]) for name, tensor in tensors.items()}
        return path.name

    def finish(self, config: Mapping[str, Any], source: Path) -> None:
        """Add the index, `config`, and the tokenizer and generation settings of the folder `source`."""
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": self._weight_map}
        write_json(self._folder / "model.safetensors.index.json", index)
        write_json(self._folder / "config.json", config)
        available = list_files(source)
        names = tokenizer_files(available)
        if "generation_config.json" in available:
            names.append("generation_config.json")
        for name in names:
            shutil.copyfile(source / name, self._folder / name)
