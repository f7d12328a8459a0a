"""The linear layers of a site, as one tensor rank holds them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight, stack_rows
from nybble_model.architecture.sites import Projection, Site
from nybble_model.nn.rounding import Rounding
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.cuts import SublayerCut


@dataclass(frozen=True, slots=True)
class _HostProjection:
    """A rank's part of one projection, before it is fused with its neighbours."""

    module: str
    weight: Weight
    bias: Tensor | None
    transform: InputTransform | None

    @property
    def transform_kind(self) -> object:
        return None if self.transform is None else self.transform.kind


@dataclass(frozen=True, slots=True)
class _Matmul:
    """Projections whose weights are stacked, and the width of each."""

    module: str  # of the first
    layer: Loaded
    widths: list[int]


class SiteLinear:
    """Maps a site's input to the output of each of its projections.

    Neighbours with the same transform prepare the input once. If their weights are of the same kind too,
    they run as one matmul.
    """

    def __init__(self, ops: Backend[Any], weights: ModelWeights, site: Site, cut: SublayerCut) -> None:
        self._ops = ops
        self._stages: list[tuple[InputTransform | None, list[_Matmul]]] = []
        projections = [_read_projection(weights, site, projection, cut) for projection in site.projections]
        for _, group in groupby(projections, key=lambda projection: projection.transform_kind):
            same_transform = list(group)
            runs = groupby(same_transform, key=lambda projection: projection.weight.kind)
            matmuls = [self._fuse(list(run)) for _, run in runs]
            transform = same_transform[0].transform
            if transform is not None:
                transform = transform.to(ops.device)
            self._stages.append((transform, matmuls))
        self.nbytes = sum(matmul.layer.nbytes for _, matmuls in self._stages for matmul in matmuls)

    def __call__(self, x: Tensor, rounding: Rounding) -> list[Tensor]:
        outputs: list[Tensor] = []
        for transform, matmuls in self._stages:
            prepared = x if transform is None else self._ops.prepare(x, transform)
            for matmul in matmuls:
                stacked = rounding.linear(self._ops, matmul.module, prepared, matmul.layer)
                outputs += stacked.split(matmul.widths, dim=1)
        return outputs

    def _fuse(self, run: list[_HostProjection]) -> _Matmul:
        weight = stack_rows([projection.weight for projection in run])
        widths = [projection.weight.shape[0] for projection in run]
        if all(projection.bias is None for projection in run):
            return _Matmul(run[0].module, self._ops.load(weight), widths)
        biases = [torch.zeros(width) if own.bias is None else own.bias for own, width in zip(run, widths, strict=True)]
        return _Matmul(run[0].module, self._ops.load(weight, torch.cat(biases)), widths)


def _read_projection(weights: ModelWeights, site: Site, projection: Projection, cut: SublayerCut) -> _HostProjection:
    module = projection.linear.module
    rows = cut.rows(site, projection)
    columns, transform = cut.columns(site, module)

    first, last = (int(row) for row in rows.aminmax())
    weight = weights.matrices[module].read(slice(first, last + 1), columns)
    if not torch.equal(rows, torch.arange(first, last + 1)):
        weight = weight.rows(rows - first)

    # Where the ranks' outputs are summed, only one of them may add the bias.
    adds_bias = projection.linear.bias and (cut.rank.index == 0 or not site.writes_residual)
    bias = weights.vectors[f"{module}.bias"].read()[rows] if adds_bias else None
    return _HostProjection(module, weight, bias, transform)
