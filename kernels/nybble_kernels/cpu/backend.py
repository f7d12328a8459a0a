"""Checks each op's arguments and hands it to native code, to run at once or to record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Backend, BackendSettings, Draw, KVCache, page_size
from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cpu.memory import Arena, Workspace, map_bytes
from nybble_kernels.cpu.native import load_module, supported_isas
from nybble_kernels.tables import round_table
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight, CodebookWeight, DenseWeight, Weight

_FORMATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


@dataclass(frozen=True, slots=True, kw_only=True)
class PanelLayer:
    panels: Any  # csrc/panels.h; points into `storage`
    storage: Tensor
    shape: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes


@dataclass(slots=True)
class _Recording:
    """Native programs, with a collective between each and the next."""

    program: Any  # the last, to which ops are added
    forward: Callable[[Batch], Tensor]  # this and `buffers` own memory that the programs point into
    buffers: Batch
    earlier: list[tuple[Any, Callable[[Tensor], None], Tensor]] = field(default_factory=list)
    workspace: Workspace = field(default_factory=Workspace)
    on_logit_rows: bool = False


def _address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    assert tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


class CpuBackend(Backend[PanelLayer]):
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    has_thread_pool = True

    def __init__(
        self,
        *,
        num_threads: int,
        kv_dtype: torch.dtype = torch.float16,
        int8_activations: bool = True,
        native: ModuleType | None = None,
    ) -> None:
        self.kv_dtype = kv_dtype
        self.int8_activations = int8_activations
        self._native = native or load_module(supported_isas()[0])
        self._pool = self._native.Pool(num_threads)
        self._arena = Arena()
        self._recording: _Recording | None = None

    @classmethod
    def create(cls, settings: BackendSettings) -> Self:
        return cls(
            num_threads=settings.num_threads, kv_dtype=settings.kv_dtype, int8_activations=settings.int8_activations
        )

    @property
    def detail(self) -> str:
        return self._native.__name__.rpartition("_")[2]

    def load(self, weight: Weight, bias: Tensor | None = None) -> PanelLayer:
        num_outputs, num_inputs = weight.shape
        if isinstance(weight, DenseWeight):
            sources = [weight.values, None, None]
            layout = (self._format(weight.values.dtype), 0, 0, False, 1)
        else:
            zeros = weight.zeros if isinstance(weight, AffineWeight) else None
            sources = [weight.codes, weight.scales, zeros]
            kind = self._native.Format["affine" if isinstance(weight, AffineWeight) else "codebook"]
            layout = (kind, weight.bits, weight.group_size, zeros is not None, weight.weights_per_code)
        panels = self._native.Panels(layout[0], num_outputs, num_inputs, *layout[1:])

        storage = self._arena.take(panels.nbytes + (0 if bias is None else 4 * self._padded(num_outputs)))
        if bias is not None:
            bias = storage[panels.nbytes :].view(torch.float32)[:num_outputs].copy_(bias)
        panels.place(storage.data_ptr(), _address(bias, torch.float32))
        if isinstance(weight, CodebookWeight):
            table = weight.table.cpu().contiguous()
            integers, step, offset = round_table(table) or (None, 0.0, 0.0)
            panels.set_table(_address(table, torch.float32), _address(integers, torch.int8), step, offset)
        sources = [None if source is None else source.cpu().contiguous() for source in sources]
        panels.repack(self._pool, *(0 if source is None else source.data_ptr() for source in sources))
        return PanelLayer(panels=panels, storage=storage, shape=weight.shape)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        shape = (num_blocks, num_kv_heads, page_size(head_dim + -head_dim % 16, self.kv_dtype))  # csrc/attention.h
        nbytes = torch.Size(shape).numel() * self.kv_dtype.itemsize
        keys, values = (map_bytes(nbytes, huge_pages=True).view(self.kv_dtype).view(shape) for _ in range(2))
        return KVCache(keys=keys, values=values, head_dim=head_dim)

    def embed(self, ids: Tensor, table: PanelLayer, first_id: int = 0) -> Tensor:
        return self._op("embed", (len(ids), table.shape[1]), _address(ids, torch.int32), table.panels, first_id)

    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        assert transform.gather is None or transform.gather.max() < x.shape[1]
        vectors = _address(transform.gather, torch.int32), _address(transform.scale, torch.float32)
        return self._op("prepare", (len(x), transform.width(x.shape[1])), self._rows(x), *vectors, transform.hadamard)

    def linear(self, x: Tensor, layer: PanelLayer, *, float32: bool = False) -> Tensor:
        assert x.shape[1] == layer.shape[1]
        return self._op("linear", (len(x), layer.shape[0]), self._rows(x), layer.panels, self.int8_activations)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.shape == y.shape
        return self._op("add", x.shape, self._rows(x), self._rows(y))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._op("scale", x.shape, self._rows(x), factor)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        assert x.shape[1] % len(weight) == 0 and (bias is None or bias.shape == weight.shape)
        vectors = _address(weight, torch.float32), _address(bias, torch.float32)
        return self._op("norm", x.shape, self._rows(x), *vectors, len(weight), eps, center)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        assert times is None or times.shape == x.shape
        factors = self._native.Rows(0, 0, 0) if times is None else self._rows(times)
        return self._op("activate", x.shape, self._rows(x), self._native.Activation[kind], factors)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        vectors = _address(positions, torch.int32), _address(frequencies, torch.float32)
        return self._op("rotary_angles", (len(positions), 2 * len(frequencies)), *vectors, gain)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        assert len(x) == len(angles) and x.shape[1] % head_dim == 0 and angles.shape[1] <= head_dim
        return self._op("rotate", x.shape, self._rows(x), self._rows(angles), head_dim)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        group: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        assert k.shape == v.shape == (len(q), cache.keys.shape[1] * cache.head_dim) and q.shape[1] % k.shape[1] == 0
        pages = batch.page_tables[group]
        indices = (batch.positions, pages.slots, batch.seq_starts, pages.block_tables[0])
        return self._op(
            "attention",
            q.shape,
            *map(self._rows, (q, k, v)),
            self._format(cache.keys.dtype),
            *(_address(part, cache.keys.dtype) for part in (cache.keys, cache.values)),
            cache.head_dim,
            *(_address(index, torch.int32) for index in indices),
            pages.block_tables.stride(0),
            scale,
            window or 2**31,
        )

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        rows = batch.logit_rows
        if self._recording:
            self._recording.on_logit_rows = True
        return self._op("logit_rows", (len(rows), x.shape[1]), self._rows(x), _address(rows, torch.int32))

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        assert logits.shape[0] == len(draws)
        tokens: list[int] = self._native.sample(self._pool, self._rows(logits), draws)
        return tokens

    def communicate(self, x: Tensor, collective: Callable[[Tensor], None]) -> Tensor:
        if (recording := self._recording) is None:
            return super().communicate(x, collective)
        assert not recording.on_logit_rows
        recording.earlier.append((recording.program, collective, recording.workspace.alias(x)))
        recording.program = self._native.Program()
        return x

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        recording = self._recording = _Recording(self._native.Program(), forward, buffers)
        try:
            result = forward(buffers)
        finally:
            self._recording = None
        max_tokens, max_logits = len(buffers.token_ids), len(buffers.logit_rows)

        def replay(size: BatchSize) -> Tensor:
            assert size.num_tokens <= max_tokens and size.num_logits <= max_logits
            for program, collective, x in recording.earlier:
                program.run(self._pool, size.num_tokens, 0)
                collective(x[: size.num_tokens])
            recording.program.run(self._pool, size.num_tokens, size.num_logits)
            return result[: size.num_logits if recording.on_logit_rows else size.num_tokens]

        return replay

    def read_memory(self, data: Tensor, num_streams: int, prefetch_bytes: int) -> int:
        """For measuring bandwidth: each thread reads its share as that many streams. Returns the bytes read."""
        address = _address(data, data.dtype)
        return int(self._native.read_memory(self._pool, address, data.nbytes, num_streams, prefetch_bytes))

    def multiply_in_registers(self) -> int:
        """For measuring the peak of integer arithmetic. Returns the multiplies plus adds done, in a few ms."""
        return int(self._native.multiply_in_registers(self._pool, 1 << 20))

    def _op(self, name: str, shape: tuple[int, ...], *arguments: object) -> Tensor:
        """Record or run the native op `name`, whose last argument is a new output of `shape`."""
        num_rows, width = shape
        # Tiles write whole panels. The extra cache line keeps rows of a power-of-two width out of one cache set.
        stride = self._padded(width) + 16
        recording = self._recording
        program = recording.program if recording else self._native.Program()
        out = (recording.workspace.take(num_rows, stride) if recording else torch.empty(num_rows, stride))[:, :width]
        getattr(program, name)(*arguments, self._rows(out))
        if not recording:
            program.run(self._pool, num_rows, num_rows)
        return out

    def _rows(self, x: Tensor) -> Any:
        assert x.dtype == torch.float32 and x.is_cpu and x.stride(1) == 1
        return self._native.Rows(x.data_ptr(), x.stride(0), x.shape[1])

    def _format(self, dtype: torch.dtype) -> Any:
        return self._native.Format[_FORMATS[dtype]]

    def _padded(self, width: int) -> int:
        return width + -width % int(self._native.ROW_PADDING)
