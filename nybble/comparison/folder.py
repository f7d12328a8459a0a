"""A comparison's output folder, which keeps every finished measurement so that a later run can reuse it.

    comparison.csv, .json, .svg     the last run's table and plot
    checkpoints/gptq-4bit-KEY/      what was quantized
    .records/KEY.json               one measurement

A key is the digest of all the facts that decide its content. Other facts give another key, so nothing stale is found.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec

from nybble_model import __version__
from nybble_model.errors import NybbleError
from nybble_model.storage.digests import json_digest
from nybble_model.storage.file_errors import reading, writing
from nybble_quantize.job.recipe import Recipe

T = TypeVar("T")
Facts = Mapping[str, object]

_RECORDS = ".records"
_CSV, _JSON, _PLOT = "comparison.csv", "comparison.json", "comparison.svg"
_CHECKPOINTS = "checkpoints"


class ComparisonFolder:
    """The paths in an output folder, and its records."""

    def __init__(self, path: Path) -> None:
        """Making one refuses a folder in which files of somebody else would be replaced."""
        self.path = path.expanduser().absolute()
        self.csv = self.path / _CSV
        self.json = self.path / _JSON
        self.plot = self.path / _PLOT
        self._records = self.path / _RECORDS
        with reading(self.path):
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise NybbleError(f"The output {path} is not a folder.", "Choose another -o.")
            is_ours = self._records.is_dir()
        for name in () if is_ours else (_CSV, _JSON, _PLOT, "config.json"):
            if os.path.lexists(self.path / name):
                raise NybbleError(f"The output {path} holds a {name} that compare did not write.", "Choose another -o.")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Path]:
        """Make the folder and keep other processes out. Gives an empty scratch folder, which lasts as long."""
        scratch = self._records / "scratch"
        with writing(self.path):
            try:
                held = filelock.FileLock(self._records / "lock").acquire(blocking=False)
            except filelock.Timeout:
                raise NybbleError(
                    f"Another comparison is writing {self.path}.", "Wait, or choose another -o."
                ) from None
        with held:
            with writing(scratch):
                if scratch.exists():  # that of a killed run
                    shutil.rmtree(scratch)
                scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def checkpoint(self, recipe: Recipe, facts: Facts) -> Path:
        """Where the checkpoint that those facts decide is, or will be."""
        return self.path / _CHECKPOINTS / f"{recipe.method}-{recipe.bits:g}bit-{_key(facts)[:12]}"

    def recall(self, kind: type[T], facts: Facts) -> T | None:
        """What was measured under those facts. None if nothing was, or if its record was cut short."""
        path = self._record(kind, facts)
        with reading(path):
            if not path.exists():
                return None
            data = path.read_bytes()
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError:
            return None

    def remember(self, measurement: msgspec.Struct, facts: Facts) -> None:
        """Keep a measurement for `recall`."""
        path = self._record(type(measurement), facts)
        with writing(path):
            path.write_bytes(msgspec.json.encode(measurement))

    def _record(self, kind: type, facts: Facts) -> Path:
        return self._records / f"{kind.__name__.lower()}-{_key(facts)}.json"


def _key(facts: Facts) -> str:
    return json_digest({**facts, "version": __version__})
