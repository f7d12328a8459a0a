"""The Triton back end. No op of a forward pass waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.batch import Batch
from nybble_kernels.reference.backend import TorchOps
from nybble_kernels.triton.attention import paged_attention
from nybble_kernels.triton.embed import affine_rows
from nybble_kernels.triton.layout import PlanarLayer, repack
from nybble_kernels.triton.matmul import affine_matmul
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.weights import AffineWeight, Weight


@dataclass(frozen=True, slots=True)
class DenseLayer:
    values: Tensor  # [N, K] in the back end's dtype
    bias: Tensor | None  # [N] fp32

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.bias is None else self.bias.nbytes)


Layer = PlanarLayer | DenseLayer


class TritonBackend(TorchOps, Backend[Layer]):
    name = "triton"
    int8_activations = False

    def __init__(self, device: torch.device | str, *, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = self.kv_dtype = dtype
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"The triton back end cannot compute in {dtype}. Use float16 or bfloat16.")
        if self.device.type == "cpu" and not INTERPRETED:
            raise ValueError("The triton back end needs a GPU. To interpret it on a CPU, set TRITON_INTERPRET=1.")

    @property
    def detail(self) -> str:
        return "interpreter" if INTERPRETED else super().detail

    def load(self, weight: Weight, bias: Tensor | None = None) -> Layer:
        bias = None if bias is None else bias.to(self.device, torch.float32).contiguous()
        if isinstance(weight, AffineWeight):
            return repack(weight, bias, self.device)
        return DenseLayer(weight.values.to(self.device, self.dtype), bias)

    def embed(self, ids: Tensor, table: Layer, first_id: int = 0) -> Tensor:
        if isinstance(table, DenseLayer):
            rows = ids - first_id
            inside = rows.clamp(0, len(table.values) - 1)
            return table.values.index_select(0, inside).masked_fill_((rows != inside)[:, None], 0)
        with torch.cuda.device_of(ids):  # Triton launches on the current device, wherever the tensors are
            return affine_rows(ids.contiguous(), table, first_id, self.dtype)

    def linear(self, x: Tensor, layer: Layer, *, float32: bool = False) -> Tensor:
        out_dtype = torch.float32 if float32 else self.dtype
        if isinstance(layer, DenseLayer):
            return _dense_matmul(self._operand(x), layer, out_dtype)
        with torch.cuda.device_of(x):
            return affine_matmul(self._operand(x), layer, out_dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache, batch: Batch, *, scale: float, window: int | None
    ) -> Tensor:
        q, k, v = (self._operand(x) for x in (q, k, v))
        with torch.cuda.device_of(q):
            return paged_attention(q, k, v, cache, batch, scale=scale, window=window)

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
