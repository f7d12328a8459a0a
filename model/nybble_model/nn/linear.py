"""The linear layers of a site, as one tensor rank holds them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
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


class _LazyProjection:
    """A rank's part of one projection, before it is read and fused with its neighbours."""

    def __init__(self, weights: ModelWeights, site: Site, projection: Projection, cut: SublayerCut) -> None:
        self.module = projection.linear.module
        self.name = f"{self.module} ({projection.name})"  # a module may hold several
        self.width = projection.width if projection.split is None else len(cut.channels(projection.split))
        self._columns, self.transform = cut.columns(site, self.module)
        self.transform_kind = None if self.transform is None else self.transform.kind
        self._matrix = weights.matrices[self.module]
        self._num_experts = site.num_experts
        self._find_rows = partial(cut.rows, site, projection)
        # Where the ranks' outputs are summed, only one of them may add the bias.
        adds_bias = projection.linear.bias and (cut.rank.index == 0 or not site.writes_residual)
        self._bias = weights.vectors[f"{self.module}.bias"] if adds_bias else None

    def read(self, experts: range = range(1)) -> tuple[Weight, Tensor | None]:
        """The weight and the bias of some experts. A site without experts has one."""
        by_expert = self._find_rows().view(self._num_experts, -1)[experts.start : experts.stop]
        rows = by_expert.flatten()
        if _is_run(rows):
            weight = _read_rows(self._matrix, rows, self._columns)
        else:  # an expert at a time, so that the rows of other ranks are never all in memory
            weight = stack_rows([_read_rows(self._matrix, own, self._columns) for own in by_expert])
        return weight, None if self._bias is None else self._bias.read()[rows]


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
        projections = [_LazyProjection(weights, site, projection, cut) for projection in site.projections]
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

    def _load(self, site: Site, projections: list[_LazyProjection]) -> list[_AnyMatmul]:
        ops = self._ops
        if site.is_routed:
            load = partial(ops.load_named_experts, num_experts=site.num_experts, is_routed=True)
            return [_ExpertMatmul(each.module, load(each.name, each.read)) for each in projections]

        kind = _ExactMatmul if site.stays_dense else _Matmul
        matmuls: list[_AnyMatmul] = []
        remaining = iter(projections)
        for layer in ops.load_named(projections[0].name, partial(_read_fused, projections)):
            first = next(remaining)
            widths = [first.width]
            while sum(widths) < layer.shape[0]:
                widths.append(next(remaining).width)
            matmuls.append(kind(first.module, layer, widths))
        return matmuls


def _read_fused(projections: list[_LazyProjection]) -> Iterator[tuple[Weight, Tensor | None]]:
    """A weight and a bias for each run of projections whose weights are of one kind."""
    parts = [projection.read() for projection in projections]
    for _, group in groupby(parts, key=lambda part: part[0].kind):
        run = list(group)
        stacked = stack_rows([weight for weight, _ in run])
        if all(bias is None for _, bias in run):
            yield stacked, None
        else:
            yield stacked, torch.cat([torch.zeros(weight.shape[0]) if bias is None else bias for weight, bias in run])


def _repeated(transform: InputTransform, count: int, num_inputs: int) -> InputTransform:
    """The transform that applies this one to each of `count` runs of `num_inputs` columns."""
    gather, scale = transform.gather, transform.scale
    if gather is not None:
        offsets = num_inputs * torch.arange(count, dtype=gather.dtype, device=gather.device)
        gather = (gather + offsets[:, None]).where(gather >= 0, -1).flatten()
    if scale is not None:
        scale = scale.repeat(count)
    return replace(transform, gather=gather, scale=scale)


def _read_rows(matrix: LazyWeight, rows: Tensor, columns: slice) -> Weight:
    first, last = (int(row) for row in rows.aminmax())
    weight = matrix.read(slice(first, last + 1), columns)
    return weight if _is_run(rows) else weight.rows(rows - first)


def _is_run(rows: Tensor) -> bool:
    return bool((rows.diff() == 1).all())
