"""Writes a model folder so that it appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nybble_model.errors import NybbleError, first_line
from nybble_model.folder import MANIFEST, list_files, tokenizer_files
from nybble_model.formats.tensors import checksum
from nybble_model.textfiles import write_json

_STAGING = ".nybble-partial"


class OutputTakenError(NybbleError):
    pass


@contextlib.contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """An empty folder whose files become `output` if the block succeeds, and are removed if it fails.

    `output` must be absent or empty. What a killed run left behind is cleared away.
    """
    # An existing folder may be a mount point, which a rename cannot replace.
    in_place = output.is_dir()
    if output.exists() and (not in_place or list_files(output) - {_STAGING, "lost+found"}):
        raise OutputTakenError(
            f"{output} already exists and is not an empty folder.", "Remove it, or choose another -o."
        )
    staging = output / _STAGING if in_place else output.with_name(f".{output.name}{_STAGING}")
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with _locked(staging, output):
            try:
                for stale in staging.iterdir():
                    stale.unlink()
                yield staging
                _publish(staging, output, in_place)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        cause = f"Cannot write {output}: {first_line(error)}."
        raise NybbleError(cause, "Check the free space and the permissions there.") from None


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


def _publish(staging: Path, output: Path, in_place: bool) -> None:
    files = sorted(staging.iterdir(), key=lambda path: (path.name == MANIFEST, path.name == "config.json"))
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if not in_place:
        staging.rename(output)
        return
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

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        path = self._folder / next(self._names)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
        self._weight_map |= dict.fromkeys(tensors, path.name)
        self._nbytes += sum(tensor.nbytes for tensor in tensors.values())
        self.checksums |= {name: checksum([tensor]) for name, tensor in tensors.items()}

    def finish(self, config: Mapping[str, Any], source: Path) -> None:
        """Add the index, `config`, and the tokenizer and generation settings of the folder `source`."""
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": self._weight_map}
        write_json(self._folder / "model.safetensors.index.json", index)
        write_json(self._folder / "config.json", config)
        available = list_files(source)
        for name in [*tokenizer_files(available), *available & {"generation_config.json"}]:
            shutil.copyfile(source / name, self._folder / name)
