"""The folder of weight files: who may write one, and which go when it is full.

    MODEL-VARIANT-KEY.weights   a finished file. Every process that maps it holds a shared lock on it.
    MODEL-VARIANT-KEY.partial   one that is being written, under its writer's exclusive lock
    MODEL-VARIANT-KEY.checks    what the start-up checks found with that file
    lock                        held to add, grow or remove any of them

The OS drops a process's locks however it ends, so a file that can be locked exclusively is one that nobody uses.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from nybble_kernels.cache import cache_root
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.progress import stage

log = logging.getLogger(__name__)

ANOTHER_FOLDER = "Set NYBBLE_CACHE_DIR to a folder on a disk that you can write, and that has room."

_FINISHED, _PARTIAL, _CHECKS = ".weights", ".partial", ".checks"
_SPARE_DISK_BYTES = 1_000_000_000  # that are left free for others, or on a small disk a twentieth of it
_POLL_S = 0.1


class CacheError(NybbleError):
    """The weight cache cannot take a file."""


class CacheEntry:
    """One name in the folder. Its methods raise OSError if the folder is of no use."""

    def __init__(self, name: str, most_bytes: int) -> None:
        """`most_bytes` bounds all of the folder's files together."""
        self._folder = _private_folder()
        self._most_bytes = most_bytes
        self._reserved_bytes = 0
        self.path = self._folder / (name + _FINISHED)
        self.checks_path = self.path.with_suffix(_CHECKS)
        self._partial_path = self.path.with_suffix(_PARTIAL)

    @property
    def is_in_memory(self) -> bool:
        """Whether the folder's file system keeps its files in memory, from which the OS cannot drop them."""
        folder = self._folder.resolve()
        mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        return next((mounts[path] for path in (folder, *folder.parents) if path in mounts), "") in ("tmpfs", "ramfs")

    def open(self) -> BinaryIO | None:
        """The finished file, if there is one. It is not evicted while it is open or mapped."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(file)
            fcntl.flock(file, fcntl.LOCK_SH)
            on_failure.pop_all()
        with contextlib.suppress(OSError):  # eviction goes by the time of access, which few file systems keep up
            os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))
        return file

    def discard(self, status: os.stat_result) -> None:
        """Remove the finished file, if it is still the one with that status. Those who map it keep their copy."""
        with contextlib.suppress(OSError), _locked(self._folder):
            if os.path.samestat(self.path.stat(), status):
                _remove(self.path)

    def write_checks(self, data: bytes) -> None:
        """Replace the record of the start-up checks. A reader must be able to tell a torn one."""
        with _locked(self._folder), _open_private(self.checks_path) as file:
            file.truncate(file.write(data))

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """An empty file, once no other process is writing this entry. It goes unless it is published."""
        file = self._claim()
        if file is None:
            with stage("Waiting for another process to write the weight cache"):
                while (file := self._claim()) is None:
                    time.sleep(_POLL_S)
        status = os.fstat(file.fileno())
        self._reserved_bytes = 0
        try:
            yield file
        finally:
            with contextlib.suppress(OSError), _locked(self._folder):
                if os.path.samestat(self._partial_path.stat(), status):
                    self._partial_path.unlink()
            with contextlib.suppress(OSError):  # on a full disk, its buffer fails again
                file.close()

    def reserve(self, nbytes: int) -> None:
        """Let the file that is being written grow to that size, evicting others. Raises CacheError if it cannot."""
        if nbytes <= self._reserved_bytes:
            return
        with _locked(self._folder):
            self._remove_useless()
            self._evict_for(nbytes)
            os.truncate(self._partial_path, nbytes)  # so that other writers count it
        self._reserved_bytes = nbytes

    def publish(self, file: BinaryIO) -> None:
        """Make what `writing` gave the finished file. Its bytes must be on the disk."""
        with _locked(self._folder):
            _remove(self.path)
            self._partial_path.rename(self.path)
            fcntl.flock(file, fcntl.LOCK_SH)

    def _claim(self) -> BinaryIO | None:
        with _locked(self._folder), contextlib.ExitStack() as unless_claimed:
            file = unless_claimed.enter_context(_open_private(self._partial_path))
            if not _try_lock(file):
                return None
            file.truncate(0)
            unless_claimed.pop_all()
            return file

    def _remove_useless(self) -> None:
        """What killed writers have left, and this variant's files from an earlier source or build."""
        variant = self.path.stem.rpartition("-")[0]
        for path in _files(self._folder):
            is_useless = path.suffix == _PARTIAL or path.stem.rpartition("-")[0] == variant
            if is_useless and not _is_in_use(path):
                _remove(path)

    def _evict_for(self, nbytes: int) -> None:
        """Remove the least recently used files that are in the way, but none if that would not be enough."""
        statuses = {path: path.stat() for path in _files(self._folder) if path != self._partial_path}
        idle = sorted((path for path in statuses if not _is_in_use(path)), key=lambda path: statuses[path].st_atime_ns)
        total_bytes = sum(status.st_size for status in statuses.values())
        idle_bytes = sum(statuses[path].st_size for path in idle)

        over_bound_bytes = total_bytes + nbytes - self._most_bytes
        if over_bound_bytes > idle_bytes:
            busy_bytes = total_bytes - idle_bytes
            beside = f", and running servers use {format_bytes(busy_bytes)}" if busy_bytes else ""
            raise CacheError(
                f"The weight cache may hold {format_bytes(self._most_bytes)}, "
                f"but this model needs {format_bytes(nbytes)}{beside}.",
                f"Pass --weight-cache-bytes {int(1.1 * (busy_bytes + nbytes) / 1e9) + 1}g.",
            )
        disk = shutil.disk_usage(self._folder)
        free_bytes = disk.free - min(_SPARE_DISK_BYTES, disk.total // 20)
        over_disk_bytes = nbytes - self._reserved_bytes - free_bytes
        if over_disk_bytes > idle_bytes:
            lacking = format_bytes(over_disk_bytes - idle_bytes)
            raise CacheError(f"The disk of {self._folder} lacks {lacking} for this model's weights.", ANOTHER_FOLDER)

        excess_bytes = max(over_bound_bytes, over_disk_bytes)
        for path in idle:
            if excess_bytes <= 0:
                break
            log.info("Evicting %s from the weight cache.", path.name)
            _remove(path)
            excess_bytes -= statuses[path].st_size


def bytes_in_use(other_than: str | None = None) -> int:
    """The size of the files that running servers map, but for those whose names begin so."""
    own_prefixes = () if other_than is None else (other_than,)
    with contextlib.suppress(OSError):  # then no server has any
        folder = _folder_path()
        others = [path for path in folder.glob("*" + _FINISHED) if not path.name.startswith(own_prefixes)]
        if others:
            with _locked(folder):
                return sum(path.stat().st_size for path in others if _is_in_use(path))
    return 0


def _folder_path() -> Path:
    return cache_root() / f"weights-{os.getuid()}"


def _private_folder() -> Path:
    """Native code trusts these files, and they hold models that may be licensed to this user alone."""
    folder = _folder_path()
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o002:
        raise PermissionError(f"{folder} is not a folder of this user's own")
    if status.st_mode & 0o077:  # Kubernetes opens a volume to the pod's group
        with contextlib.suppress(OSError):  # it may be mounted read-only
            folder.chmod(0o700)
    return folder


def _open_private(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _open_private(folder / "lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:  # NFS locks a file exclusively only if it is open for writing
            return not _try_lock(file)
    except FileNotFoundError:
        return False


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix in (_FINISHED, _PARTIAL)]


def _remove(path: Path) -> None:
    if path.suffix == _FINISHED:
        path.with_suffix(_CHECKS).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
