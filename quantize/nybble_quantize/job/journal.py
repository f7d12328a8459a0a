"""What a run has finished so far. It lies beside the shards, so that the same command can resume."""

import logging
from functools import partial
from itertools import takewhile
from pathlib import Path

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nybble_kernels.weights import WeightFormat
from nybble_model.storage.manifest import MatrixRecord
from nybble_model.storage.tensor_store import checksum

log = logging.getLogger(__name__)

JOURNAL = "journal.json"


class JournalEntry(msgspec.Struct, kw_only=True):
    """One step, which wrote one shard."""

    shard: str = ""
    checksums: dict[str, str] = {}
    layers: dict[str, MatrixRecord] = {}
    errors: dict[str, float] = {}
    notes: list[str] = []


class Journal(msgspec.Struct, kw_only=True):
    """A run's plan, and the steps of it that are done."""

    identity: str  # of all that decides the bytes
    schemes: dict[str, WeightFormat | None] = {}
    sensitivities: dict[str, float] = {}
    entries: list[JournalEntry] = []
    seconds: float = 0
    peak_memory_bytes: int = 0

    def save(self, folder: Path) -> None:
        """Replace the file in one step, so that it is never half written."""
        draft = folder / f"{JOURNAL}.draft"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(folder / JOURNAL)


def open_journal(folder: Path, identity: str) -> Journal:
    """The steps of an earlier run with that identity whose shards are whole. All else in the folder is deleted."""
    try:
        journal = msgspec.json.decode((folder / JOURNAL).read_bytes(), type=Journal)
    except (FileNotFoundError, msgspec.DecodeError):
        journal = Journal(identity=identity)
    if journal.identity != identity:
        log.warning("An unfinished run in this place had another model, text or settings. Starting over.")
        journal = Journal(identity=identity)
    journal.entries = list(takewhile(partial(_is_whole, folder), journal.entries))
    kept = {JOURNAL, *(entry.shard for entry in journal.entries)}
    for path in folder.iterdir():
        if path.name not in kept:
            path.unlink()
    return journal


def read_shard(folder: Path, entry: JournalEntry) -> dict[str, Tensor]:
    """The tensors that a step wrote, copied so that the file may be replaced."""
    return {name: tensor.clone() for name, tensor in load_file(folder / entry.shard).items()}


def _is_whole(folder: Path, entry: JournalEntry) -> bool:
    try:
        return {name: checksum([tensor]) for name, tensor in read_shard(folder, entry).items()} == entry.checksums
    except (FileNotFoundError, SafetensorError):  # a power cut can lose what was written before the journal
        return False
