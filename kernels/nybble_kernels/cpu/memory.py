"""Memory straight from the OS: zeroed, aligned, resident only once touched, and freed with its last tensor."""

import contextlib
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def map_bytes(nbytes: int, *, huge_pages: bool = False) -> Tensor:
    slack = _HUGE_PAGE if huge_pages else 0
    region = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE if huge_pages else 0
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # a hint that not every OS takes
            region.madvise(mmap.MADV_HUGEPAGE, start, nbytes)  # only whole ones, so never more than nbytes is resident
    return whole[start : start + nbytes]


class Arena:
    """Lays weights end to end, so that even small ones share huge pages and decoding misses the TLB less."""

    _REGION_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        if nbytes > len(self._free):
            self._free = map_bytes(max(nbytes, self._REGION_BYTES), huge_pages=True)
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _CACHE_LINE :]
        return taken


class Workspace:
    """The activation buffers of a recorded program.

    A buffer is handed out again once the tensor made from it is gone. Ops replay in the order in which
    they were recorded, so what was safe to reuse then is safe on every run, and all layers share a few
    buffers that stay in cache.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)
        self._buffers: dict[int, Tensor] = {}  # by address

    def take(self, num_rows: int, stride: int) -> Tensor:
        free = self._free[num_rows, stride]
        buffer = free.pop() if free else map_bytes(4 * num_rows * stride).view(torch.float32).numpy()
        lease = buffer.reshape(num_rows, stride)  # lives exactly as long as the tensor and its slices
        weakref.finalize(lease, free.append, buffer)
        self._buffers[buffer.ctypes.data] = torch.from_numpy(buffer)
        return torch.from_numpy(lease)

    def alias(self, x: Tensor) -> Tensor:
        """A view of an op's output that does not keep its buffer from being handed out again."""
        return self._buffers[x.data_ptr()].as_strided(x.shape, x.stride())
