"""The CPUs and memory that this process may really use. In a container, that is less than the machine has."""

import ctypes
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cpus(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """At most one for each physical core: a second thread on a core only competes for its vector units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(cgroup_root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def free_memory_bytes(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Counts the page cache as free, since the OS gives it back on demand."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups(cgroup_root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            free.append(int(limit[0]) - int(used[0]) + cache)
    return max(0, min(free))


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    status = _words(Path("/proc/self/status"))
    if "VmHWM:" in status:  # getrusage would count the peak of the process that started this one
        return int(status[status.index("VmHWM:") + 1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_freed_memory() -> None:
    """glibc keeps what was freed, such as the copies made while loading weights, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in both versions of the hierarchy. Each may set a limit."""
    own = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _words(Path("/proc/self/cgroup"))]
    for relative in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        yield root / relative
        yield root / controller / relative


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
