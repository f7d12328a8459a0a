"""Remembers that a weight file has passed the start-up checks, which read every weight, so later starts need not.

That is sound because nothing that the checks judge can differ unseen. The file's name pins the model's files and the
build, and checksums pin its bytes. The record pins the settings, and the bits of a short pass stand for the machine.
"""

import logging

import msgspec
import torch

from nybble_kernels.cpu.weight_file import DamagedFileError, read_sealed, sealed
from nybble_model.storage.weight_cache import CacheEntry
from nybble_server.engine.plan import RoundingReport
from nybble_server.worker.collectives import Collectives

log = logging.getLogger(__name__)


class _Passed(msgspec.Struct, frozen=True, kw_only=True):
    settings: str
    sample: list[float]
    rounding: RoundingReport


class CheckRecord:
    """One rank's record. Checks involve all ranks, so all of them make the same calls, and get the same answers."""

    def __init__(self, entry: CacheEntry | None, settings: object, peers: Collectives | None) -> None:
        """`entry` is None if the rank had no file when it started. The repr of `settings` must match the record's."""
        self._settings = repr(settings)
        self._peers = peers
        self._sample: list[float] = []
        passed = None if entry is None else _read(entry)
        is_found = self._holds_for_all(passed is not None and passed.settings == self._settings)
        self._passed = passed if is_found else None

    @property
    def is_found(self) -> bool:
        """Whether the weights that are mapped have passed the checks that these settings ask for, on every rank."""
        return self._passed is not None

    def recall(self, sample: list[float]) -> RoundingReport | None:
        """What the rounding survey found, if all checks passed before and this is the sample that they came with."""
        self._sample = sample
        if self._passed is None or not self._holds_for_all(sample == self._passed.sample):
            return None
        return self._passed.rounding

    def write(self, entry: CacheEntry, rounding: RoundingReport) -> None:
        """Note that every check has passed, after `recall`. One rank may call this alone."""
        passed = _Passed(settings=self._settings, sample=self._sample, rounding=rounding)
        try:
            entry.write_checks(sealed(msgspec.msgpack.encode(passed)))
        except OSError as error:
            log.warning("The next start will repeat the start-up checks, since they cannot be recorded: %s.", error)

    def _holds_for_all(self, holds: bool) -> bool:
        if self._peers is None:
            return holds
        return self._peers.sum_over_job(torch.tensor([float(not holds)])).item() == 0


def _read(entry: CacheEntry) -> _Passed | None:
    try:
        with entry.checks_path.open("rb") as file:
            return msgspec.msgpack.decode(read_sealed(file), type=_Passed)
    except (OSError, DamagedFileError, msgspec.DecodeError):
        return None
