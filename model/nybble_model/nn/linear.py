"""The linear layers of a site, as one tensor rank holds them."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Experts, Loaded
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight, stack_rows
from nybble_model.architecture.sites import Projection, Site
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import AddAdapters, SiteInput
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

    def __call__(self, ops: Backend[Any], x: SiteInput, rounding: Rounding) -> list[Tensor]:
        stacked = rounding.linear(ops, self.module, x.values, self.layer)
        return list(stacked.split(self.widths, dim=1))


@dataclass(frozen=True, slots=True)
class _ExactMatmul(_Matmul):
    """Projections in which a small error does much harm, such as a router's. Nothing is rounded."""

    def __call__(self, ops: Backend[Any], x: SiteInput, rounding: Rounding) -> list[Tensor]:
        stacked = ops.linear(x.values, ops.without_rounding(self.layer), float32=True)
        return list(stacked.split(self.widths, dim=1))


@dataclass(frozen=True, slots=True)
class _ExpertMatmul:
    """One projection of all experts."""

    module: str
    layer: Experts[Loaded]

    def __call__(self, ops: Backend[Any], x: SiteInput, rounding: Rounding) -> list[Tensor]:
        assert x.routes is not None
        return [rounding.expert_linear(ops, self.module, x.values, self.layer, x.routes)]


_AnyMatmul = _Matmul | _ExpertMatmul


class SiteLinear:
    """Maps a site's input to the output of each of its projections.

    Neighbours with the same transform prepare the input once. If their weights are of the same kind too,
    they run as one matmul, unless they are those of experts.
    """

    def __init__(self, ops: Backend[Any], weights: ModelWeights, site: Site, cut: SublayerCut) -> None:
        self._ops = ops
        self._site = site
        self._stages: list[tuple[InputTransform | None, list[_AnyMatmul]]] = []
        projections = [_read_projection(weights, site, projection, cut) for projection in site.projections]
        for _, group in groupby(projections, key=lambda projection: projection.transform_kind):
            same_transform = list(group)
            transform = same_transform[0].transform
            if transform is not None:
                if site.top_k is not None and site.input_split is not None:  # each choice has an input of its own
                    transform = _repeated(transform, site.top_k, len(cut.channels(site.input_split)))
                transform = transform.to(ops.device)
            self._stages.append((transform, self._load(site, same_transform)))
        self.nbytes = sum(matmul.layer.nbytes for _, matmuls in self._stages for matmul in matmuls)

    def __call__(self, x: SiteInput, rounding: Rounding, adapters: AddAdapters | None = None) -> list[Tensor]:
        outputs: list[Tensor] = []
        for transform, matmuls in self._stages:
            prepared = x if transform is None else replace(x, values=self._ops.prepare(x.values, transform))
            products = [output for matmul in matmuls for output in matmul(self._ops, prepared, rounding)]
            if adapters is not None and self._site.takes_adapters:
                products = adapters(self._site.projections[len(outputs)], prepared.values, products)
            outputs += products
        return outputs

    def _load(self, site: Site, projections: list[_HostProjection]) -> list[_AnyMatmul]:
        ops = self._ops
        if site.is_routed:
            return [
                _ExpertMatmul(each.module, ops.load_experts(each.weight, each.bias, site.num_experts))
                for each in projections
            ]
        runs = groupby(projections, key=lambda projection: projection.weight.kind)
        return [self._fuse(list(run), _ExactMatmul if site.stays_dense else _Matmul) for _, run in runs]

    def _fuse(self, run: list[_HostProjection], kind: type[_Matmul]) -> _Matmul:
        weight = stack_rows([projection.weight for projection in run])
        widths = [projection.weight.shape[0] for projection in run]
        if all(projection.bias is None for projection in run):
            return kind(run[0].module, self._ops.load(weight), widths)
        biases = [torch.zeros(width) if own.bias is None else own.bias for own, width in zip(run, widths, strict=True)]
        return kind(run[0].module, self._ops.load(weight, torch.cat(biases)), widths)


def _repeated(transform: InputTransform, count: int, num_inputs: int) -> InputTransform:
    """The transform that applies this one to each of `count` runs of `num_inputs` columns."""
    gather, scale = transform.gather, transform.scale
    if gather is not None:
        offsets = num_inputs * torch.arange(count, dtype=gather.dtype, device=gather.device)
        gather = (gather + offsets[:, None]).where(gather >= 0, -1).flatten()
    if scale is not None:
        scale = scale.repeat(count)
    return replace(transform, gather=gather, scale=scale)


def _read_projection(weights: ModelWeights, site: Site, projection: Projection, cut: SublayerCut) -> _HostProjection:
    module = projection.linear.module
    rows = cut.rows(site, projection)
    columns, transform = cut.columns(site, module)

    matrix = weights.matrices[module]
    if _is_run(rows):
        weight = _read_rows(matrix, rows, columns)
    else:  # an expert at a time, so that the rows of other ranks are never all in memory
        weight = stack_rows([_read_rows(matrix, own, columns) for own in rows.view(site.num_experts, -1)])

    # Where the ranks' outputs are summed, only one of them may add the bias.
    adds_bias = projection.linear.bias and (cut.rank.index == 0 or not site.writes_residual)
    bias = weights.vectors[f"{module}.bias"].read()[rows] if adds_bias else None
    return _HostProjection(module, weight, bias, transform)


def _read_rows(matrix: LazyWeight, rows: Tensor, columns: slice) -> Weight:
    first, last = (int(row) for row in rows.aminmax())
    weight = matrix.read(slice(first, last + 1), columns)
    return weight if _is_run(rows) else weight.rows(rows - first)


def _is_run(rows: Tensor) -> bool:
    return bool((rows.diff() == 1).all())
