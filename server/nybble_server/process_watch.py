"""Notices that a process on this machine has frozen while it starts, when it cannot yet be asked for heartbeats."""

import psutil

STOPPED_S = 10
IDLE_S = 300


class ProcessWatch:
    """Follows a process's state and its CPU time. It counts the time that it is given, so ours may be suspended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_s = 0.0
        self._idle_s = 0.0

    def find_hang(self, elapsed_s: float, *, may_idle: bool = False) -> str | None:
        """Why the process counts as hung, or None. `may_idle` says that it could be waiting for a download."""
        try:
            process = psutil.Process(self._pid)
            cpu_s = sum(process.cpu_times()[:2])
            is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.NoSuchProcess:
            return None  # its parent reports that
        is_idle = cpu_s == self._cpu_s and (is_stopped or not may_idle)
        self._idle_s = self._idle_s + elapsed_s if is_idle else 0
        self._cpu_s = cpu_s
        if is_stopped and self._idle_s >= STOPPED_S:
            return f"it has been stopped for {STOPPED_S} seconds while loading"
        if self._idle_s >= IDLE_S:
            return f"it has done nothing for {IDLE_S} seconds while loading"
        return None
