"""The back end that runs ops in native code on the CPU."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from nybble_kernels.backend import (
    BackendSettings,
    Draw,
    Experts,
    KVCache,
    ReadExperts,
    ReadLayers,
    SlotCache,
    page_size,
)
from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cpu.fusion import merge
from nybble_kernels.cpu.lora import split_lora
from nybble_kernels.cpu.memory import Arena, Workspace, map_bytes
from nybble_kernels.cpu.native import address, as_rows, load_module, padded_width, supported_isas
from nybble_kernels.cpu.panels import PanelLayer, repack
from nybble_kernels.cpu.program import Program
from nybble_kernels.cpu.replay import CompiledStep
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.oplist.ops import Primitive
from nybble_kernels.oplist.recording import RecordingBackend
from nybble_kernels.packing import round_up
from nybble_kernels.weights import Weight


class PanelStore(Protocol):
    """A file that takes the place of memory for the layers that are loaded by name."""

    def layers(self, name: str, read: ReadLayers) -> list[PanelLayer]:
        """As `Backend.load_named`."""

    def experts(self, name: str, read: ReadExperts, num_experts: int, *, is_routed: bool) -> Experts[PanelLayer]:
        """As `Backend.load_named_experts`."""


class CpuBackend(RecordingBackend[PanelLayer]):
    """The kernels of csrc/ on a thread pool of their own, with fp32 activations."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    has_thread_pool = True
    maps_weights = True

    def __init__(
        self,
        *,
        num_threads: int,
        kv_dtype: torch.dtype = torch.float16,
        int8_activations: bool = True,
        native: ModuleType | None = None,
    ) -> None:
        """`native` is the extension module to use, by default the best that this CPU can run."""
        self.kv_dtype = kv_dtype
        self.int8_activations = int8_activations
        self._native = native or load_module(supported_isas()[0])
        self._pool = self._native.Pool(num_threads)
        self._arena = Arena()
        self._store: PanelStore | None = None

    @classmethod
    def create(cls, settings: BackendSettings) -> Self:
        return cls(
            num_threads=settings.num_threads, kv_dtype=settings.kv_dtype, int8_activations=settings.int8_activations
        )

    @property
    def detail(self) -> str:
        return self._native.__name__.rpartition("_")[2]

    @property
    def native(self) -> ModuleType:
        """The extension module."""
        return self._native

    @property
    def pool(self) -> Any:
        """Its native pool of threads."""
        return self._pool

    @property
    def prefetch_bytes(self) -> int:
        """How far ahead of its loads a matmul prefetches each stream of weights."""
        return int(self._native.PREFETCH_BYTES)

    def load(self, weight: Weight, bias: Tensor | None = None) -> PanelLayer:
        return repack(self._native, self._pool, self._arena, weight, bias, int8_activations=self.int8_activations)

    def load_experts(self, weight: Weight, bias: Tensor | None, num_experts: int) -> Experts[PanelLayer]:
        num_rows, num_inputs = weight.shape
        assert num_rows % num_experts == 0
        num_outputs = num_rows // num_experts
        num_padded = padded_width(self._native, num_outputs)
        if num_padded > num_outputs:  # no tile may span two experts, so each repeats its last row
            firsts = num_outputs * torch.arange(num_experts)
            rows = (firsts[:, None] + torch.arange(num_padded).clamp(max=num_outputs - 1)).flatten()
            weight = weight.rows(rows)
            bias = None if bias is None else bias[rows]
        return Experts(stacked=self.load(weight, bias), num_experts=num_experts, shape=(num_outputs, num_inputs))

    def load_named(self, name: str, read: ReadLayers) -> list[PanelLayer]:
        return super().load_named(name, read) if self._store is None else self._store.layers(name, read)

    def load_named_experts(
        self, name: str, read: ReadExperts, num_experts: int, *, is_routed: bool
    ) -> Experts[PanelLayer]:
        if self._store is None:
            return super().load_named_experts(name, read, num_experts, is_routed=is_routed)
        return self._store.experts(name, read, num_experts, is_routed=is_routed)

    @contextlib.contextmanager
    def loading_from(self, store: PanelStore) -> Iterator[None]:
        """Have `store` give the layers that are loaded by name inside."""
        self._store = store
        try:
            yield
        finally:
            self._store = None

    def with_own_memory(self) -> Self:
        """This back end, with the same threads, for layers whose memory is to be freed apart from the others'."""
        other = copy.copy(self)
        other._arena = Arena()
        return other

    def without_rounding(self, layer: PanelLayer) -> PanelLayer:
        return replace(layer, rounds_inputs=False) if layer.rounds_inputs else layer

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        shape = torch.Size([num_blocks, num_kv_heads, page_size(round_up(head_dim, 16), self.kv_dtype)])
        nbytes = shape.numel() * self.kv_dtype.itemsize

        def pages() -> Tensor:
            """Laid out as csrc/attention.h says."""
            return map_bytes(nbytes, huge_pages=True).view(self.kv_dtype).view(shape)

        return KVCache(keys=pages(), values=pages(), head_dim=head_dim)

    def new_slot_cache(self, num_slots: int, slot_size: int, max_drafts: int) -> SlotCache:
        memory = map_bytes(4 * num_slots * slot_size, huge_pages=True)
        return SlotCache(slots=memory.view(torch.float32).view(num_slots, slot_size), max_drafts=max_drafts)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        assert logits.shape[0] == len(draws)
        tokens: list[int] = self._native.sample(self._pool, as_rows(self._native, logits), draws)
        return tokens

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        op_list = fuse(split_lora(self.record(forward, buffers)), merge)
        return CompiledStep(op_list, buffers, Workspace(self._row_stride), self._new_program)

    def read_memory(self, data: Tensor, num_streams: int, prefetch_bytes: int) -> int:
        """Read `data` to measure the bandwidth, in 1 to 8 streams on each thread. Returns the bytes read."""
        assert 1 <= num_streams <= 8
        start = address(data, data.dtype)
        return int(self._native.read_memory(self._pool, start, data.nbytes, num_streams, prefetch_bytes))

    def multiply_in_registers(self) -> int:
        """Run dot instructions for a few ms, to measure their peak rate. Returns the multiplies plus adds done."""
        return int(self._native.multiply_in_registers(self._pool, 1 << 20))

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Among the other weights' huge pages. It is touched, so that it is resident as the metrics say."""
        return self._arena.take(math.prod(shape) * dtype.itemsize).zero_().view(dtype).view(shape)

    def _run_now(self, op: Primitive) -> Tensor:
        num_rows, width = op.out.shape
        out = torch.empty(num_rows, self._row_stride(width))[:, :width]
        program = self._new_program()
        program.append(replace(op, out=out))
        program.run(num_rows, num_rows)
        return out

    def _new_program(self) -> Program:
        return Program(self._native, self._pool)

    def _row_stride(self, width: int) -> int:
        """The extra cache line keeps rows of a power-of-two width out of one cache set."""
        return padded_width(self._native, width) + 16
