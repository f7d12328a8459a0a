"""Knows a model by the content of its files, and notices if they change during a job."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from nybble_model.progress import Stage, stage
from nybble_model.storage.companions import deciding_files, list_model_files
from nybble_model.storage.digests import FileStamp, bytes_digest, meaning_digest, remembered_digest, text_digest
from nybble_model.storage.file_errors import changed_while_read
from nybble_model.storage.folder import read_config, weight_entry, weight_files
from nybble_model.storage.gguf.file_names import is_gguf, part_names
from nybble_model.storage.quantization_config import read_settings

_NUM_READERS = 8  # hashing releases the GIL, and one core hashes more slowly than a disk reads


class ModelContent:
    """The files of a model's folder, or its GGUF files, as they are now. Make it before the model is opened."""

    def __init__(self, folder: Path) -> None:
        self._is_gguf = is_gguf(folder)
        self._folder = folder.parent if self._is_gguf else folder
        self._settings_files = self._list_settings_files()
        if self._is_gguf:
            self._weight_files = part_names(folder.name)
        else:
            available = list_model_files(folder)
            entry = weight_entry(available, folder, read_config(folder), read_settings(folder))
            # One that is missing is reported when the model is opened.
            self._weight_files = [name for name in weight_files(folder, entry) if name in available]
        names = (*self._settings_files, *self._weight_files)
        self._stamps = {name: FileStamp.of(self._folder / name) for name in names}
        self._digests: dict[str, str] = {}

    @property
    def weight_stamps(self) -> dict[str, FileStamp]:
        """The stamp of each file of weights."""
        return {name: self._stamps[name] for name in self._weight_files}

    @cached_property
    def digest(self) -> str:
        """The digest of the weights and config.json, which decide what the model computes."""
        nbytes = sum(self._stamps[name].size for name in self._weight_files)
        names = self._weight_files if self._is_gguf else ["config.json", *self._weight_files]
        with stage("Hashing the weights", nbytes, "bytes") as hashing, ThreadPoolExecutor(_NUM_READERS) as pool:
            digests = list(pool.map(partial(self._digest_of, hashing=hashing), names))
        self.check_unchanged()
        return "sha256:" + text_digest("\n".join(digests))

    @cached_property
    def settings_digests(self) -> dict[str, str]:
        """The digest of each file that decides the model's answers, apart from its weights."""
        return {name: self._digest_of(name) for name in self._settings_files}

    def check_unchanged(self) -> None:
        """Raise NybbleError unless all that has been read so far came from the files as they first were."""
        added_or_removed = set(self._list_settings_files()) ^ set(self._settings_files)
        if added_or_removed:
            raise changed_while_read(self._folder / min(added_or_removed))
        for name, earlier in self._stamps.items():
            stamp = FileStamp.of(self._folder / name)
            if stamp == earlier:
                continue
            # A new owner, mode or link changes only the ctime. So does a write whose mtime is set back.
            may_be_same = stamp._replace(ctime_ns=earlier.ctime_ns) == earlier and name in self._digests
            if not may_be_same or self._hash(name) != self._digests[name]:
                raise changed_while_read(self._folder / name)
            self._stamps[name] = stamp

    def _list_settings_files(self) -> list[str]:
        return [] if self._is_gguf else deciding_files(list_model_files(self._folder))

    def _digest_of(self, name: str, hashing: Stage | None = None) -> str:
        if name not in self._digests:
            digest = self._hash(name, hashing)
            if FileStamp.of(self._folder / name) != self._stamps[name]:
                raise changed_while_read(self._folder / name)
            self._digests[name] = digest
        return self._digests[name]

    def _hash(self, name: str, hashing: Stage | None = None) -> str:
        if name in self._weight_files:
            return remembered_digest(self._folder / name, bytes_digest, hashing)
        return remembered_digest(self._folder / name, meaning_digest)
