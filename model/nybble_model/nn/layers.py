"""The decoder's parts that own weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight, stack_rows

if TYPE_CHECKING:  # the benchmarks run the decoder without the libraries that the readers need
    from nybble_model.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Piece:
    """One output of a projection."""

    weight: Weight
    bias: Tensor | None
    transform: InputTransform | None

    def rows(self, index: Tensor) -> Piece:
        return Piece(self.weight.rows(index), None if self.bias is None else self.bias[index], self.transform)


class Projection:
    """Linear layers that share an input. Neighbours with the same transform prepare it once, and if they
    are of the same kind too, they run as one matmul."""

    def __init__(self, ops: Backend[Any], pieces: Sequence[Piece]) -> None:
        self._ops = ops
        self._stages = []
        for _, same_transform in groupby(pieces, key=lambda piece: piece.transform and piece.transform.kind):
            group = list(same_transform)
            fused = [self._fuse(list(run)) for _, run in groupby(group, key=lambda piece: piece.weight.kind)]
            self._stages.append((group[0].transform and group[0].transform.to(ops.device), fused))
        self.nbytes: int = sum(layer.nbytes for _, fused in self._stages for layer, _ in fused)

    def __call__(self, x: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for transform, fused in self._stages:
            prepared = self._ops.prepare(x, transform) if transform else x
            for layer, widths in fused:
                outputs += self._ops.linear(prepared, layer).split(widths, dim=1)
        return outputs

    def _fuse(self, run: list[Piece]) -> tuple[Any, list[int]]:
        biases = [piece.bias for piece in run if piece.bias is not None]
        layer = self._ops.load(stack_rows([piece.weight for piece in run]), torch.cat(biases) if biases else None)
        return layer, [piece.weight.shape[0] for piece in run]


class Norm:
    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, module: str) -> None:
        self._ops, self._spec = ops, checkpoint.spec
        self.weight = checkpoint.vectors[f"{module}.weight"].read().to(ops.device, torch.float32)
        bias = checkpoint.vectors.get(f"{module}.bias")
        self._bias = bias.read().to(ops.device, torch.float32) if bias else None
        self.nbytes = self.weight.nbytes * (2 if bias else 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.norm(x, self.weight, self._bias, eps=self._spec.norm_eps, center=self._spec.layer_norm)


class Positions:
    """How the model learns where a token is: a table added to its embedding, or angles for its attention."""

    def __init__(self, ops: Backend[Any], checkpoint: Checkpoint, *, with_table: bool) -> None:
        self._ops, self._rotary = ops, checkpoint.spec.rotary
        module = checkpoint.layout.names.position_embedding
        self._table = ops.load(checkpoint.matrices[module].read()) if module and with_table else None
        self._frequencies = torch.tensor(self._rotary.frequencies if self._rotary else (), device=ops.device)
        self.nbytes: int = self._table.nbytes if self._table else 0

    def add_to(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._ops.add(x, self._ops.embed(positions, self._table)) if self._table else x

    def angles(self, positions: Tensor) -> Tensor | None:
        return self._ops.rotary_angles(positions, self._frequencies, self._rotary.gain) if self._rotary else None
