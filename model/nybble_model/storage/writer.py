"""Writes a model folder so that it appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.folder import MANIFEST, list_files, tokenizer_files
from nybble_model.storage.tensor_store import checksum
from nybble_model.textfiles import write_json

_STAGING = ".nybble-partial"
_MOVING = "moving.txt"


class OutputTakenError(NybbleError):
    pass


@contextlib.contextmanager
def staged_folder(output: Path, *, journal: str | None = None) -> Iterator[Path]:
    """A hidden folder whose files become `output`, which must be absent or empty, if the block succeeds.

    It starts empty and is removed on failure. With the name of a `journal`, a file that is not published, it
    starts with what the last attempt left, and outlives an interruption or a full disk.
    """
    # An existing folder may be a mount point, which a rename cannot replace.
    in_place = output.is_dir()
    staging = output / _STAGING if in_place else output.with_name(f".{output.name}{_STAGING}")
    moved = _half_published(staging, output)
    if output.exists() and (not in_place or list_files(output) - {_STAGING, "lost+found", *moved}):
        raise OutputTakenError(
            f"{output} already exists and is not an empty folder.", "Remove it, or choose another -o."
        )
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with _locked(staging, output):
            for name in moved:
                (output / name).rename(staging / name)
            for stale in () if journal else staging.iterdir():
                stale.unlink()
            keep = bool(journal)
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
        remedy = "Check the free space and the permissions there." + " The same command then resumes." * bool(journal)
        raise NybbleError(f"Cannot write {output}: {first_line(error)}.", remedy) from None


def _half_published(staging: Path, output: Path) -> set[str]:
    """The files that a run had already moved into `output` when it was killed."""
    if not (staging / _MOVING).is_file() or not list_files(staging) & {"config.json", MANIFEST}:  # those go last
        return set()
    return set((staging / _MOVING).read_text().splitlines()) & list_files(output)


@contextlib.contextmanager
def _locked(staging: Path, output: Path) -> Iterator[None]:
    descriptor = os.open(staging, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputTakenError(f"Another process is writing {output}.", "Wait, or choose another -o.") from None
        yield
    finally:
        os.close(descriptor)


def _publish(staging: Path, output: Path, in_place: bool, journal: str | None) -> None:
    files = [staging / name for name in list_files(staging) - {journal}]
    files.sort(key=lambda path: (path.name == MANIFEST, path.name == "config.json"))
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if not in_place:
        staging.rename(output)
        if journal:
            (output / journal).unlink()
        return
    (staging / _MOVING).write_text("\n".join(path.name for path in files))
    for path in files:  # the two without which no reader opens the folder go last
        path.rename(output / path.name)


class ShardWriter:
    """Fills a folder with safetensors shards, one at a time."""

    def __init__(self, folder: Path, num_shards: int) -> None:
        self._folder = folder
        self._names = iter(f"model-{number:05}-of-{num_shards:05}.safetensors" for number in range(1, num_shards + 1))
        self._weight_map: dict[str, str] = {}
        self._nbytes = 0
        self.checksums: dict[str, str] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Returns the shard's name."""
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
        for name in [*tokenizer_files(available), *available & {"generation_config.json"}]:
            shutil.copyfile(source / name, self._folder / name)
