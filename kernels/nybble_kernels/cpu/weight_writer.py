"""Writes a weight file as a model loads, with a layer or a few experts in memory at a time."""

import os
from collections.abc import Callable
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from nybble_kernels.backend import Experts, ReadExperts, ReadLayers
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.panels import PanelLayer
from nybble_kernels.cpu.weight_file import EmptyWeight, Index, Span, StoredLayer, checksums_of, sealed
from nybble_kernels.packing import round_up

_ALIGNMENT = 64  # a cache line
_BLOCK_BYTES = 1 << 20  # under one checksum, outside stacks of experts. It is one thread's task.
_EXPERT_CHUNK_BYTES = 16 << 20
_FLUSH_BYTES = 64 << 20  # the OS cannot take unwritten pages back, so they count against a memory limit


class WeightWriter:
    """A `PanelStore` that writes each layer to a file. The layers that it returns have shapes, and cannot be run."""

    def __init__(self, ops: CpuBackend, file: BinaryIO, make_room: Callable[[int], None]) -> None:
        """`make_room` is told the size that the file is about to reach, and may raise."""
        self._ops = ops
        self._file = file
        self._make_room = make_room
        self._layers: dict[str, list[StoredLayer]] = {}
        self._end = 0
        self._flushed = 0

    def layers(self, name: str, read: ReadLayers) -> list[PanelLayer]:
        """Write the layers that `read` gives."""
        assert name not in self._layers
        self._layers[name] = []
        outlines = []
        for weight, bias in read():
            layer = self._ops.with_own_memory().load(weight, bias)
            self._end = round_up(self._end, _ALIGNMENT)
            panels = self._write_span(layer.panel_bytes, _BLOCK_BYTES)
            bias_span = None if bias is None else self._write_span(layer.bias_bytes, _BLOCK_BYTES)
            stored = StoredLayer(weight=EmptyWeight.of(weight), num_rows=layer.shape[0], panels=panels, bias=bias_span)
            self._layers[name].append(stored)
            outlines.append(_outline(layer.shape))
        return outlines

    def experts(self, name: str, read: ReadExperts, num_experts: int, *, is_routed: bool) -> Experts[PanelLayer]:
        """Write a stack of experts. The first shows how many more to take at once."""
        assert name not in self._layers
        self._end = offset = round_up(self._end, _ALIGNMENT)
        checksums: list[int] = []
        biases = []
        count = 1
        while len(checksums) < num_experts:
            chunk = range(num_experts)[len(checksums) : len(checksums) + count]
            weight, bias = read(chunk)
            experts = self._ops.with_own_memory().load_experts(weight, bias, len(chunk))
            expert_bytes = len(experts.stacked.panel_bytes) // len(chunk)
            checksums += self._write_span(experts.stacked.panel_bytes, expert_bytes).checksums
            biases.append(experts.stacked.bias_bytes.clone())
            count = max(1, _EXPERT_CHUNK_BYTES // expert_bytes)

        panels = Span(offset=offset, nbytes=self._end - offset, block_bytes=expert_bytes, checksums=checksums)
        stored = StoredLayer(
            weight=EmptyWeight.of(weight),
            num_rows=experts.stacked.shape[0] // len(chunk) * num_experts,
            panels=panels,
            bias=None if bias is None else self._write_span(torch.cat(biases), _BLOCK_BYTES),
            expert_rows=experts.shape[0],
            is_routed=is_routed,
        )
        self._layers[name] = [stored]
        stacked = _outline((stored.num_rows, weight.shape[1]))
        return Experts(stacked=stacked, num_experts=num_experts, shape=experts.shape)

    def finish(self, key: str) -> None:
        """Write the index. The whole file is then on the disk."""
        index = Index(key=key, data_bytes=self._end, layers=self._layers)
        self._write(memoryview(sealed(msgspec.msgpack.encode(index))))
        self._file.truncate(self._end)
        self._flush()

    def _write_span(self, data: Tensor, block_bytes: int) -> Span:
        checksums = checksums_of(self._ops, data, block_bytes)
        span = Span(offset=self._end, nbytes=len(data), block_bytes=block_bytes, checksums=checksums)
        self._write(data.numpy().data)
        return span

    def _write(self, data: memoryview) -> None:
        self._make_room(self._end + len(data))
        self._file.seek(self._end)
        self._end += self._file.write(data)
        if self._end - self._flushed >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        """The pages are dropped too, so that the mapping checks what the disk holds, and can get huge pages."""
        self._file.flush()
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._flushed = self._end


def _outline(shape: tuple[int, int]) -> PanelLayer:
    return PanelLayer(panels=None, storage=torch.empty(0, dtype=torch.uint8), shape=shape, rounds_inputs=False)
