"""Linear layers as the Triton back end holds them, and the choice of how to multiply by one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.triton import tiles
from nybble_kernels.triton.layout import PlanarWeight
from nybble_kernels.triton.matmul import packed_matmul
from nybble_kernels.triton.rows import packed_rows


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

    def multiply(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        """As `Backend.linear`."""
        w = self.values.T
        if x.is_cpu:
            # torch has no CPU kernel for `out_dtype`, and on some CPUs its bf16 one lets NaN beside a slice leak in.
            y = x.float() @ w.float()
        elif out_dtype == x.dtype and self.bias is None:
            return x @ w
        else:
            y = torch.mm(x, w, out_dtype=torch.float32)
        if self.bias is not None:
            y += self.bias
        return y.to(out_dtype)

    def embed(self, ids: Tensor, first_id: int, dtype: torch.dtype) -> Tensor:
        """As `Backend.embed`."""
        rows = ids - first_id
        inside = rows.clamp(0, len(self.values) - 1)
        return self.values.index_select(0, inside).masked_fill_((rows != inside)[:, None], 0).to(dtype)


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

    def multiply(self, x: Tensor, out_dtype: torch.dtype, *, joins: bool = False) -> Tensor:
        """As `Backend.linear`, but the result may be in splits. `packed_matmul` explains that, and `joins`."""
        float32 = out_dtype == torch.float32
        plan = self.tiling.for_tokens(len(x), float32=float32)
        if plan is not None:
            tile = tiles.TILES[plan.tile]
            return packed_matmul(x, self.weight, self.bias, tile, plan.splits, float32=float32, joins=joins)
        decoded = packed_rows(None, self.weight, 0, x.dtype)
        return DenseLayer(decoded, self.bias if len(self.bias) else None).multiply(x, out_dtype)

    def embed(self, ids: Tensor, first_id: int, dtype: torch.dtype) -> Tensor:
        """As `Backend.embed`."""
        return packed_rows(ids.contiguous(), self.weight, first_id, dtype)


Layer = PackedLayer | DenseLayer
