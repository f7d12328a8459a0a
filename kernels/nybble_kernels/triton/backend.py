"""The back end that runs ops as Triton kernels on a GPU. No op of a forward pass waits for the device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from nybble_kernels.backend import BackendSettings, Draw, KVCache
from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cache import cache_root
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.oplist.recording import RecordingBackend
from nybble_kernels.oplist.step import Bindings, OpList
from nybble_kernels.reference.attention import new_kv_cache
from nybble_kernels.reference.backend import rotary_angles
from nybble_kernels.reference.sampling import sample
from nybble_kernels.triton import tiles
from nybble_kernels.triton.attention import paged_attention
from nybble_kernels.triton.embed import packed_rows
from nybble_kernels.triton.fusion import ActivatePrepare, AddNorm, merge
from nybble_kernels.triton.graphs import CapturedSteps, graph_recorder
from nybble_kernels.triton.layout import PlanarWeight, repack
from nybble_kernels.triton.matmul import packed_matmul
from nybble_kernels.triton.norm import add_norm, norm
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.triton.pointwise import activate, rotate
from nybble_kernels.triton.prepare import prepare
from nybble_kernels.weights import DenseWeight, Weight


@dataclass(frozen=True, slots=True)
class DenseLayer:
    """An unquantized weight and its bias, which torch multiplies."""

    values: Tensor  # [N, K] in the back end's dtype
    bias: Tensor | None  # [N] fp32

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True, slots=True)
class PackedLayer:
    """A quantized weight in the planar layout, with its bias and the tiles that multiply it."""

    weight: PlanarWeight
    bias: Tensor  # [N] fp32, or empty
    tiling: tiles.Tiling

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.num_outputs, self.weight.num_inputs

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.bias.nbytes


Layer = PackedLayer | DenseLayer


class TritonBackend(RecordingBackend[Layer]):
    """Triton kernels on one GPU, with fp16 or bf16 activations. Decode steps replay from CUDA graphs."""

    name = "triton"
    int8_activations = False
    supports_float32 = False
    supports_int8_activations = False
    has_decode_graphs = True
    is_emulated = bool(INTERPRETED)
    is_tunable = not INTERPRETED

    def __init__(self, device: torch.device | str, *, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"The triton back end cannot compute in {dtype}. Use float16 or bfloat16.")
        if self.kv_dtype not in (dtype, torch.int8):
            raise ValueError(f"The triton back end cannot keep a KV cache in {kv_dtype}. Use {dtype} or int8.")
        if self.device.type == "cpu" and not INTERPRETED:
            raise ValueError("The triton back end needs a GPU. To interpret it on a CPU, set TRITON_INTERPRET=1.")
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_root() / "triton"))
        self.tuned = tiles.tuned(self.detail)

    @classmethod
    def create(cls, settings: BackendSettings) -> Self:
        return cls(settings.device, dtype=settings.dtype, kv_dtype=settings.kv_dtype)

    @property
    def detail(self) -> str:
        return "interpreter" if INTERPRETED else super().detail

    def load(self, weight: Weight, bias: Tensor | None = None) -> Layer:
        if bias is not None:
            bias = bias.to(self.device, torch.float32).contiguous()
        if isinstance(weight, DenseWeight):
            return DenseLayer(weight.values.to(self.device, self.dtype), bias)
        planar = repack(weight, self.device, self.dtype)
        tiling = self.tuned.get(tiles.key(planar, self.dtype)) or tiles.by_rule(planar)
        if bias is None:
            bias = planar.low.new_empty(0, dtype=torch.float32)
        return PackedLayer(planar, bias, tiling)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return new_kv_cache(num_blocks, num_kv_heads, head_dim, self.kv_dtype, self.device)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return sample(logits, draws).tolist()

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        op_list = fuse(self.record(forward, buffers), merge)
        return CapturedSteps(partial(self.replay, op_list), buffers, graph_recorder(self.device))

    def replay(self, op_list: OpList, batch: Batch) -> Tensor:
        """Launch the ops of a list on a batch. Each activation goes back to torch's allocator after its last use."""
        bindings = Bindings(op_list, batch)
        with self._current_device():
            for op, expiring in op_list.with_lifetimes():
                self._launch_into(bindings, op)
                for output in expiring:
                    bindings.release(output)
        return bindings.resolve(op_list.result)

    def _run_now(self, op: ops.Primitive) -> Tensor:
        with self._current_device():
            return self._launch_primitive(op)

    def _current_device(self) -> torch.cuda.device:
        """Triton launches on the current device, wherever the tensors are. To torch, -1 means no change."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _launch_into(self, bindings: Bindings, op: ops.Op) -> None:
        results = self._launch(bindings.resolve(op))
        for output, result in zip(op.outputs, results, strict=True):
            bindings.bind(output, result)

    def _launch(self, op: ops.Op) -> tuple[Tensor, ...]:
        """Launch an op whose arguments are real. Returns a tensor for each of its outputs."""
        match op:
            case ops.Primitive():
                return (self._launch_primitive(op),)
            case ops.Communicate():
                op.collective(op.x)
                return ()
            case AddNorm(norm=last):
                x, residual = self._operand(op.x), self._operand(op.residual)
                factor = 1.0 if op.factor is None else op.factor
                return add_norm(x, factor, residual, last.weight, last.bias, eps=last.eps, center=last.center)
            case ActivatePrepare(activate=first):
                times = None if first.times is None else self._operand(first.times)
                return (prepare(self._operand(first.x), op.prepare.transform, first.kind, times),)
        raise NotImplementedError(f"The triton back end has no kernel for {type(op).__name__}.")

    def _launch_primitive(self, op: ops.Primitive) -> Tensor:
        match op:
            case ops.Embed(table=DenseLayer()):
                return _dense_rows(op.ids, op.table, op.first_id)
            case ops.Embed():
                return packed_rows(op.ids.contiguous(), op.table.weight, op.first_id, self.dtype)
            case ops.Prepare():
                return prepare(self._operand(op.x), op.transform)
            case ops.Linear(layer=DenseLayer()):
                return _dense_matmul(self._operand(op.x), op.layer, op.out.dtype)
            case ops.Linear(layer=layer):
                float32 = op.out.dtype == torch.float32
                return packed_matmul(self._operand(op.x), layer.weight, layer.bias, layer.tiling, float32=float32)
            case ops.Add():
                return op.x + op.y
            case ops.Scale():
                return op.x * op.factor
            case ops.Norm():
                return norm(self._operand(op.x), op.weight, op.bias, eps=op.eps, center=op.center)
            case ops.Activate():
                times = None if op.times is None else self._operand(op.times)
                return activate(self._operand(op.x), op.kind, times)
            case ops.RotaryAngles():
                return rotary_angles(op.positions, op.frequencies, op.gain)
            case ops.Rotate():
                return rotate(self._operand(op.x), op.angles.contiguous(), op.head_dim)
            case ops.Attention():
                q, k, v = self._operand(op.q), self._operand(op.k), self._operand(op.v)
                return paged_attention(q, k, v, op.cache, op.batch, group=op.group, scale=op.scale, window=op.window)
            case ops.LogitRows():
                return op.x.index_select(0, op.batch.logit_rows)
        raise NotImplementedError(f"The triton back end has no kernel for {type(op).__name__}.")

    def _operand(self, x: Tensor) -> Tensor:
        """x with adjacent columns, since kernels take a row stride but no column stride."""
        assert x.dtype == self.dtype, f"activations are {x.dtype}, not {self.dtype}"
        assert x.device.type == self.device.type, f"activations are on {x.device}, not {self.device}"
        return x if x.stride(1) == 1 else x.contiguous()


def _dense_rows(ids: Tensor, table: DenseLayer, first_id: int) -> Tensor:
    rows = ids - first_id
    inside = rows.clamp(0, len(table.values) - 1)
    return table.values.index_select(0, inside).masked_fill_((rows != inside)[:, None], 0)


def _dense_matmul(x: Tensor, layer: DenseLayer, out_dtype: torch.dtype) -> Tensor:
    w = layer.values.T
    if out_dtype == x.dtype and layer.bias is None:
        return x @ w
    # torch has no CPU kernel for `out_dtype`.
    y = x.float() @ w.float() if x.is_cpu else torch.mm(x, w, out_dtype=torch.float32)
    if layer.bias is not None:
        y += layer.bias
    return y.to(out_dtype)
