"""A device's memory as its driver or the OS counts it, which is more than torch's allocator sees."""

import gc
import time

import torch

from nybble_model.host import (
    free_memory_bytes,
    peak_resident_bytes,
    resident_bytes,
    resident_bytes_at,
    resident_file_bytes,
)
from nybble_model.planning.devices import usable_on_gpu
from nybble_model.storage.weight_cache import bytes_in_use

_WALK_SHARE = 0.002  # of the time, at most, goes to walking page tables


class MemoryMeter:
    """Measures one device's memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak_bytes = 0
        self.is_gpu = device.type == "cuda"
        # In the Python API, the caller's own tensors.
        self._bytes_before = torch.cuda.memory_reserved(device) if self.is_gpu else 0

    def release_cached(self) -> None:
        """Give back to a GPU's driver what torch holds and nothing uses."""
        if self.is_gpu:
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()

    def release_dropped(self) -> None:
        """`release_cached`, with the models and graphs that only reference cycles keep alive."""
        if self.is_gpu:
            gc.collect()
            self.release_cached()

    def usable_bytes(self, share: float, own_files: str | None = None) -> int:
        """`share` of a GPU's whole memory, if more than that is free; `share` of a CPU's free memory.

        Weights that other servers map are not free, unless we would share them: their names begin with `own_files`.
        """
        if not self.is_gpu:
            needed_bytes = bytes_in_use(other_than=own_files)
            return int(share * free_memory_bytes(needed_file_bytes=needed_bytes))
        self.release_dropped()
        free, total = torch.cuda.mem_get_info(self._device)
        return usable_on_gpu(free, total, share)

    def spare_bytes(self, share: float) -> int:
        """What is left of a GPU's usable bytes, beside all that torch has taken since this meter was made.

        That includes what torch keeps for reuse, so it covers the peak of the steps since `release_cached`.
        """
        torch.cuda.synchronize(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        taken = torch.cuda.memory_reserved(self._device) - self._bytes_before
        return usable_on_gpu(free + taken, total, share) - taken

    def used_and_peak_bytes(self) -> tuple[int, int]:
        """The bytes in use now, and the most that ever were."""
        if self.is_gpu:
            free, total = torch.cuda.mem_get_info(self._device)
            used = total - free
            peak = used + torch.cuda.max_memory_reserved(self._device) - torch.cuda.memory_reserved(self._device)
        else:
            used, peak = resident_bytes(), peak_resident_bytes()
        self._peak_bytes = max(self._peak_bytes, used, peak)
        return used, self._peak_bytes


class MappingMeter:
    """Measures how much of one mapped file is resident in this process.

    The OS keeps a count for all files together, but must walk the page tables to tell them apart. The other files
    are libraries, which hardly change, so they are measured now and then and subtracted.
    """

    def __init__(self, address: int, nbytes: int) -> None:
        self._address = address
        self._nbytes = nbytes
        self._others_bytes: int | None = None
        self._next_walk_s = 0.0

    def resident_bytes(self) -> int:
        """All of it, where the OS does not say."""
        started_s = time.monotonic()
        if started_s >= self._next_walk_s and (self._others_bytes is None or self._estimate() < self._nbytes):
            own_bytes = resident_bytes_at(self._address)
            self._others_bytes = None if own_bytes is None else resident_file_bytes() - own_bytes
            self._next_walk_s = started_s + (time.monotonic() - started_s) / _WALK_SHARE
        return self._estimate()

    def _estimate(self) -> int:
        if self._others_bytes is None:
            return self._nbytes
        return max(0, min(self._nbytes, resident_file_bytes() - self._others_bytes))
