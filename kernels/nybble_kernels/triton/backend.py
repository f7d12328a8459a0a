"""The Triton back end. No op of a forward pass waits for the device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Backend, BackendSettings, KVCache
from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cache import cache_root
from nybble_kernels.reference.backend import TorchOps
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import tiles
from nybble_kernels.triton.attention import paged_attention
from nybble_kernels.triton.embed import packed_rows
from nybble_kernels.triton.graphs import CapturedSteps, recorder
from nybble_kernels.triton.layout import PlanarWeight, repack
from nybble_kernels.triton.matmul import packed_matmul
from nybble_kernels.triton.norm import norm
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.triton.pointwise import activate, rotate
from nybble_kernels.triton.prepare import prepare
from nybble_kernels.weights import DenseWeight, Weight


@dataclass(frozen=True, slots=True)
class DenseLayer:
    values: Tensor  # [N, K] in the back end's dtype
    bias: Tensor | None  # [N] fp32

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True, slots=True)
class PackedLayer:
    weight: PlanarWeight
    bias: Tensor  # [N] fp32, or empty
    tiling: tiles.Tiling

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.bias.nbytes


Layer = PackedLayer | DenseLayer


class TritonBackend(TorchOps, Backend[Layer]):
    """Triton launches on the current device wherever the tensors are, hence each op's `device_of`."""

    name = "triton"
    int8_activations = False
    supports_float32 = False
    supports_int8_activations = False
    has_decode_graphs = True
    is_emulated = bool(INTERPRETED)
    is_tunable = not INTERPRETED

    def __init__(self, device: torch.device | str, *, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = torch.device(device)
        self.dtype, self.kv_dtype = dtype, kv_dtype or dtype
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
        bias = None if bias is None else bias.to(self.device, torch.float32).contiguous()
        if isinstance(weight, DenseWeight):
            return DenseLayer(weight.values.to(self.device, self.dtype), bias)
        planar = repack(weight, self.device, self.dtype)
        tiling = self.tuned.get(tiles.key(planar, self.dtype)) or tiles.by_rule(planar)
        return PackedLayer(planar, planar.low.new_empty(0, dtype=torch.float32) if bias is None else bias, tiling)

    def embed(self, ids: Tensor, table: Layer, first_id: int = 0) -> Tensor:
        if isinstance(table, DenseLayer):
            rows = ids - first_id
            inside = rows.clamp(0, len(table.values) - 1)
            return table.values.index_select(0, inside).masked_fill_((rows != inside)[:, None], 0)
        with torch.cuda.device_of(ids):
            return packed_rows(ids.contiguous(), table.weight, first_id, self.dtype)

    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        with torch.cuda.device_of(x):
            return prepare(self._operand(x), transform)

    def linear(self, x: Tensor, layer: Layer, *, float32: bool = False) -> Tensor:
        if isinstance(layer, DenseLayer):
            return _dense_matmul(self._operand(x), layer, torch.float32 if float32 else self.dtype)
        with torch.cuda.device_of(x):
            return packed_matmul(self._operand(x), layer.weight, layer.bias, layer.tiling, float32=float32)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        with torch.cuda.device_of(x):
            return norm(self._operand(x), weight, bias, eps=eps, center=center)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        with torch.cuda.device_of(x):
            return activate(self._operand(x), kind, None if times is None else self._operand(times))

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        with torch.cuda.device_of(x):
            return rotate(self._operand(x), angles.contiguous(), head_dim)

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
        q, k, v = (self._operand(x) for x in (q, k, v))
        with torch.cuda.device_of(q):
            return paged_attention(q, k, v, cache, batch, group=group, scale=scale, window=window)

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        return CapturedSteps(forward, buffers, recorder(self.device))

    def _operand(self, x: Tensor) -> Tensor:
        """Kernels take a row stride but no column stride."""
        assert x.dtype == self.dtype, f"activations are {x.dtype}, not {self.dtype}"
        return x if x.stride(1) == 1 else x.contiguous()


def _dense_matmul(x: Tensor, layer: DenseLayer, out_dtype: torch.dtype) -> Tensor:
    w = layer.values.T
    if out_dtype == x.dtype and layer.bias is None:
        return x @ w
    # torch has no CPU kernel for `out_dtype`.
    y = x.float() @ w.float() if x.is_cpu else torch.mm(x, w, out_dtype=torch.float32)
    return (y if layer.bias is None else y.add_(layer.bias)).to(out_dtype)
