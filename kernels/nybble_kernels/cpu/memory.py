"""Memory straight from the OS: zeroed, aligned, resident only once touched, and freed with its last tensor."""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.packing import round_up

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def map_bytes(nbytes: int, *, huge_pages: bool = False) -> Tensor:
    """A new uint8 tensor in an anonymous memory map."""
    slack = _HUGE_PAGE if huge_pages else 0
    region = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE if huge_pages else 0
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # a hint that not every OS takes
            region.madvise(mmap.MADV_HUGEPAGE, start, nbytes)  # only whole ones, so never more than nbytes is resident
    return whole[start : start + nbytes]


class Arena:
    """A bump allocator for weights, so that even small ones share huge pages and decoding misses the TLB less."""

    _REGION_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        """Zeroed bytes that start on a cache line."""
        if nbytes > len(self._free):
            self._free = map_bytes(max(nbytes, self._REGION_BYTES), huge_pages=True)
        taken = self._free[:nbytes]
        self._free = self._free[round_up(nbytes, _CACHE_LINE) :]
        return taken


class Workspace:
    """The activation buffers of a compiled step.

    Ops replay in the order in which they took their buffers, so one that was free to reuse then is free on every run.
    All layers thus share a few buffers, which stay in the cache.
    """

    def __init__(self, row_stride: Callable[[int], int]) -> None:
        """`row_stride` gives the floats that a row of some width takes."""
        self._row_stride = row_stride
        self._buffers: dict[int, Tensor] = {}  # all of them, by address
        self._free: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)  # by shape

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def take(self, num_rows: int, width: int) -> Tensor:
        """[num_rows, width] fp32, in the buffer of that size that was given back last, or else in a new one."""
        stride = self._row_stride(width)
        free = self._free[num_rows, stride]
        if free:
            buffer = free.pop()
        else:
            buffer = map_bytes(4 * num_rows * stride).view(torch.float32).view(num_rows, stride)
            self._buffers[buffer.data_ptr()] = buffer
        return buffer[:, :width]

    def give_back(self, taken: Tensor) -> None:
        """Let later ops overwrite what `take` returned."""
        buffer = self._buffers[taken.data_ptr()]
        self._free[buffer.shape].append(buffer)
