"""What a run has finished so far. It lies beside the shards, so that the same command can resume."""

import os
import shutil
from functools import partial
from itertools import takewhile
from pathlib import Path

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_model.storage.file_errors import reading, writing
from nybble_model.storage.manifest import MatrixRecord
from nybble_model.storage.staging import JOURNAL, UnfinishedWorkError
from nybble_model.storage.tensor_store import checksum
from nybble_quantize.job.identity import Identity, differences


class JournalEntry(msgspec.Struct, kw_only=True):
    """One step, which wrote one shard."""

    shard: str = ""
    checksums: dict[str, str] = {}
    layers: dict[str, MatrixRecord] = {}
    errors: dict[str, float] = {}
    notes: list[str] = []
    num_unreached_experts: int = 0


class OwnText(msgspec.Struct, kw_only=True):
    """The calibration text that the model has written so far."""

    documents: list[tuple[int, ...]] = []  # token ids: a prompt and its answer
    num_prompts: int = 0  # that were answered, usably or not


class Journal(msgspec.Struct, kw_only=True):
    """A run's plan, and the steps of it that are done."""

    identity: Identity
    own_text: OwnText = msgspec.field(default_factory=OwnText)
    schemes: dict[str, WeightFormat | None] = {}
    sensitivities: dict[str, float] = {}
    entries: list[JournalEntry] = []
    seconds: float = 0
    peak_memory_bytes: int = 0

    def save(self, folder: Path) -> None:
        """Replace the file in one step, so that it is never half written."""
        draft = folder / f"{JOURNAL}.draft"
        with writing(folder / JOURNAL):
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(self))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / JOURNAL)


def open_journal(folder: Path, identity: Identity) -> Journal:
    """The steps of an earlier run whose shards are whole. One with another identity is refused, and left as it is."""
    path = folder / JOURNAL
    with reading(path):
        if not path.exists():
            return Journal(identity=identity)
        data = path.read_bytes()
    try:
        journal = msgspec.json.decode(data, type=Journal)
    except msgspec.DecodeError:
        cause = "An unfinished run for this -o was made by another version of nybble, or its journal is damaged."
        raise UnfinishedWorkError.at(folder, cause) from None
    if journal.identity != identity:
        changes = "; ".join(differences(journal.identity, identity))
        raise UnfinishedWorkError.at(folder, f"An unfinished run for this -o differs from this one: {changes}.")

    journal.entries = list(takewhile(partial(_is_whole, folder), journal.entries))
    _clear(folder, kept={JOURNAL, *(entry.shard for entry in journal.entries)})
    return journal


def read_shard(folder: Path, entry: JournalEntry) -> dict[str, Tensor]:
    """The tensors that a step wrote, copied so that the file may be replaced."""
    path = folder / entry.shard
    with reading(path):  # safetensors' own reader reports any failure as a missing or damaged file
        data = path.read_bytes()
    return load(data)


def _is_whole(folder: Path, entry: JournalEntry) -> bool:
    """A power cut can lose what was written before the journal."""
    with reading(folder / entry.shard):
        if not (folder / entry.shard).exists():
            return False
    try:
        return {name: checksum([tensor]) for name, tensor in read_shard(folder, entry).items()} == entry.checksums
    except SafetensorError:
        return False


def _clear(folder: Path, *, kept: set[str]) -> None:
    """Delete what the earlier run wrote after its last whole step."""
    with writing(folder):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in kept:
                path.unlink()
