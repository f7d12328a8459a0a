"""Decides when a rank hangs. It does no I/O and reads no clock: it counts the time that it is given."""

from nybble_server.process_watch import IDLE_S

SILENCE_S = 10  # twenty missed heartbeats
STARTING_SILENCE_S = 60  # longer, since loading makes native calls that keep the heartbeat's thread waiting
_MIN_WORK_S = 3  # of CPU time in IDLE_S. The threads of gloo and NCCL use less than this by polling.


class Liveness:
    """What the engine has heard from each rank, and how long ago."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._silent_s: dict[int, float] = {}
        self._ready: set[int] = set()
        self._work_s: dict[int, float] = {}  # each starting rank's CPU time when it last counted as progress
        self._stalled_s = 0.0

    def expect_all(self) -> None:
        """Start the clock for the ranks that have not been heard yet."""
        for rank in range(self._world_size):
            self._silent_s.setdefault(rank, 0)

    def hear_starting(self, rank: int, work_s: float | None) -> None:
        """Note a heartbeat of a rank that has used that much CPU time, or that is still fetching the model."""
        self._silent_s[rank] = 0
        if work_s is None or rank not in self._work_s or work_s - self._work_s[rank] >= _MIN_WORK_S:
            self._work_s[rank] = work_s or 0
            self._stalled_s = 0

    def hear_ready(self, rank: int) -> None:
        """Note a heartbeat of a rank that has loaded."""
        self._silent_s[rank] = 0
        self._ready.add(rank)

    def find_hangs(self, elapsed_s: float) -> list[str]:
        """Let time pass, and return a sentence for each rank that hangs."""
        hangs = []
        for rank in sorted(self._silent_s):
            self._silent_s[rank] += elapsed_s
            limit_s = SILENCE_S if rank in self._ready else STARTING_SILENCE_S
            if self._silent_s[rank] > limit_s:
                hangs.append(f"Rank {rank} hangs: it has been silent for {limit_s} seconds.")
        # One rank may wait for another, so only all of them together can stall, as on a disk that never answers.
        if self._work_s and len(self._ready) < self._world_size:
            self._stalled_s += elapsed_s
            if self._stalled_s > IDLE_S:
                hangs.append(f"Loading hangs: no rank has made progress for {IDLE_S} seconds.")
        return hangs
