"""Loads a rank's shard from its file in the weight cache, and writes that file first if there is none."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nybble_kernels.backend import Backend
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.mapped_weights import MappedWeights
from nybble_kernels.cpu.weight_file import DamagedFileError, WeightFile
from nybble_kernels.cpu.weight_writer import WeightWriter
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, first_line, format_bytes
from nybble_model.host import release_freed_memory
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import Shard
from nybble_model.progress import stage
from nybble_model.storage.weight_cache import ANOTHER_FOLDER, CacheEntry, CacheError
from nybble_server.engine.plan import MappedMemory, WeightMapping
from nybble_server.worker.memory_meter import MappingMeter
from nybble_server.worker.weight_names import file_name

log = logging.getLogger(__name__)


class WeightCache:
    """One rank's use of the cache. With no `mapping`, it loads the weights into memory."""

    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, shard: Shard, mapping: WeightMapping | None) -> None:
        """Open the rank's file if there is a sound one. Nothing is written yet."""
        self._entry: CacheEntry | None = None
        self._weights: MappedWeights | None = None
        if mapping is None:
            return
        assert isinstance(ops, CpuBackend)
        self._ops = ops
        self._mapping = mapping
        with self._explaining():
            self._entry = CacheEntry(file_name(checkpoint, shard, ops.native), mapping.most_bytes)
            if mapping.pages_experts and self._entry.is_in_memory:
                raise CacheError(f"{self._entry.path.parent} is in memory, not on a disk.", ANOTHER_FOLDER)
            self._open(self._entry)

    @property
    def mapped_entry(self) -> CacheEntry | None:
        """The entry whose file is mapped, if there is one by now."""
        return None if self._weights is None else self._entry

    def load(self, build: Callable[[], Decoder], planned_bytes: int) -> Decoder:
        """The decoder that `build` makes on the back end. To write the file, it is called once more before that."""
        if self._entry is None:
            return build()
        if self._weights is None:
            with self._explaining():
                self._write(self._entry, build, planned_bytes)
        assert self._weights is not None
        log.info("Mapping %s of weights from %s.", format_bytes(self._weights.nbytes), self._weights.file.path)
        with self._ops.loading_from(self._weights):
            return build()

    def recheck_if_written(self) -> None:
        """Call this before each step. Raises NybbleError if the file has been spoilt while it was mapped."""
        if self._weights is None:
            return
        try:
            self._weights.recheck_if_written()
        except DamagedFileError as error:
            assert self._entry is not None
            raise _discarded(self._entry, self._status, str(error)) from None

    def memory(self) -> MappedMemory | None:
        """How much of the file is in memory, if there is one."""
        if self._weights is None:
            return None
        return MappedMemory(
            nbytes=self._weights.nbytes,
            resident_bytes=self._meter.resident_bytes(),
            read_bytes=self._weights.num_bytes_read if self._mapping.pages_experts else None,
        )

    def _open(self, entry: CacheEntry) -> None:
        """Map the entry's file, unless it is missing or damaged."""
        opened = entry.open()
        if opened is None:
            return
        pages_experts = self._mapping.pages_experts
        with opened, stage("Checking the weight cache"):
            self._status = os.fstat(opened.fileno())
            try:
                # A huge page would bring in several experts that nobody chose.
                file = WeightFile(opened, entry.path.stem, huge_pages=not pages_experts)
                file.check(self._ops)
            except DamagedFileError as error:
                log.warning("%s is damaged, and will be written again: %s.", entry.path, error)
                entry.discard(self._status)
                return
        on_damage = partial(_repair, entry, self._status)
        self._weights = MappedWeights(self._ops, file, on_damage, reads_ahead=pages_experts)
        self._meter = MappingMeter(file.data.data_ptr(), self._weights.nbytes)

    def _write(self, entry: CacheEntry, build: Callable[[], Decoder], planned_bytes: int) -> None:
        with entry.writing() as file:
            self._open(entry)  # another process may have written it meanwhile
            if self._weights is not None:
                return
            entry.reserve(planned_bytes)
            log.info("Writing the repacked weights to %s, for later starts to map.", entry.path.parent)
            writer = WeightWriter(self._ops, file, entry.reserve)
            with self._ops.loading_from(writer):
                build()
            writer.finish(entry.path.stem)
            entry.publish(file)
            release_freed_memory()
            self._open(entry)
        if self._weights is None:
            raise CacheError(f"{entry.path} does not read back as it was written.", ANOTHER_FOLDER)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CacheError) as error:
            if isinstance(error, CacheError):
                cause, remedy = error.cause, error.remedy
            elif error.errno == errno.ENOMEM:
                raise
            else:
                cause, remedy = f"The weight cache cannot be used: {first_line(error)}.", ANOTHER_FOLDER
            if self._mapping.pages_experts:
                raise NybbleError(f"{cause} The model does not fit in memory without the cache.", remedy) from None
            raise NybbleError(cause, f"{remedy} Or leave out --weight-cache on.") from None


def _repair(entry: CacheEntry, status: os.stat_result, expert: str, restore: Callable[[], None]) -> None:
    """An `OnDamage`."""
    try:
        restore()
    except (OSError, DamagedFileError, NybbleError) as error:
        reason = error.cause.rstrip(".") if isinstance(error, NybbleError) else first_line(error)
        fault = f"{expert} does not match its checksum, and cannot be restored ({reason})"
        raise _discarded(entry, status, fault) from None
    log.warning("%s was damaged in %s, and has been restored from the model's own files.", expert, entry.path)


def _discarded(entry: CacheEntry, status: os.stat_result, fault: str) -> NybbleError:
    entry.discard(status)
    remedy = "Start again, which writes it anew. If its folder is read-only, remove it or pass --weight-cache off."
    return NybbleError(f"{entry.path} is damaged: {fault}.", remedy)
