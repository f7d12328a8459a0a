"""The CPUs and memory that this process may really use. In a container, that is less than the machine has."""

import contextlib
import ctypes
import math
import os
import resource
import sys
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cpus(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """How many compute threads to run, within this process's CPU affinity and cgroup quotas.

    At most one for each physical core: a second thread on a core only competes for its vector units.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(cgroup_root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no quota
            quota_us, period_us = map(int, words)
            limits.append(math.ceil(quota_us / period_us))
    return max(1, min(limits))


def limit_spinning(environment: MutableMapping[str, str] = os.environ) -> None:
    """Have torch's threads sleep soon when they wait, unless the user has chosen. torch must not be imported yet.

    By default they spin for milliseconds after each op. Where other processes use the cores too, that takes the time
    from the very thread that they wait for, and the quantizer's many small ops become several times slower.
    """
    if "OMP_WAIT_POLICY" not in environment:
        # What GNU OpenMP spins at most when it knows that threads outnumber cores. It bridges the gap between two ops.
        environment.setdefault("GOMP_SPINCOUNT", "1000")


def free_memory_bytes(cgroup_root: Path = _CGROUP_ROOT, *, needed_file_bytes: int = 0) -> int:
    """The memory left within the cgroup limits. The page cache counts as free, since the OS gives it back.

    The exception is files that other programs map and need. Up to `needed_file_bytes` of mapped pages count as used.
    """
    mapped_bytes = _kilobytes_field(Path("/proc/meminfo"), "Mapped:") or 0
    free = [psutil.virtual_memory().available - min(needed_file_bytes, mapped_bytes)]
    for group in _cgroups(cgroup_root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            cached_bytes = _memory_statistic(group, "active_file", "inactive_file")
            mapped_bytes = _memory_statistic(group, "file_mapped", "mapped_file")  # each version has one of these
            free.append(int(limit[0]) - int(used[0]) + cached_bytes - min(needed_file_bytes, mapped_bytes))
    return max(0, min(free))


def resident_bytes() -> int:
    """The resident memory of this process."""
    return int(psutil.Process().memory_info().rss)


def resident_file_bytes() -> int:
    """The part of that which is mapped from files. 0 where the OS does not say."""
    return int(getattr(psutil.Process().memory_info(), "shared", 0))


def resident_bytes_at(address: int) -> int | None:
    """The resident part of the mapping that starts there, if the OS says. That takes a walk through its pages."""
    with contextlib.suppress(OSError):
        mapping = Path("/proc/self/smaps").read_bytes().partition(b"\n%08x-" % address)[2]
        if mapping:
            return int(mapping.partition(b"\nRss:")[2].split(maxsplit=1)[0]) * 1024
    return None


def peak_resident_bytes() -> int:
    """The most memory that this process has had resident."""
    peak_bytes = _kilobytes_field(Path("/proc/self/status"), "VmHWM:")
    if peak_bytes is not None:  # getrusage would count the peak of the process that started this one
        return peak_bytes
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def release_freed_memory() -> None:
    """Give freed memory back to the OS. glibc would keep it, such as the copies made while loading weights."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _kilobytes_field(path: Path, name: str) -> int | None:
    """A field of a file in /proc, in bytes."""
    words = _words(path)
    return int(words[words.index(name) + 1]) * 1024 if name in words else None


def _memory_statistic(group: Path, *names: str) -> int:
    """The sum of some entries of a group's memory.stat."""
    words = _words(group / "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    nbytes = 0
    for name in names:
        own = statistics.get(name, 0)
        nbytes += int(statistics.get(f"total_{name}", own))  # in version 1, only total_ counts the groups below
    return nbytes


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in both versions of the hierarchy. Each may set a limit."""
    groups = {Path()}
    for line in _words(Path("/proc/self/cgroup")):  # each is ID:CONTROLLERS:PATH
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([own, *own.parents])
    for relative in groups:
        yield root / relative
        yield root / controller / relative


def _words(path: Path) -> list[str]:
    """The words of a file, or none if this system does not have it."""
    try:
        return path.read_text().split()
    except OSError:
        return []
