"""Which rows and columns of a sublayer's stored matrices one tensor rank holds."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_model.architecture.sites import Projection, Site
from nybble_model.architecture.spec import SublayerSpec
from nybble_model.architecture.splits import ChannelSplit, Split
from nybble_model.planning.sharding import TensorRank
from nybble_model.planning.sizes import SizedMatrix


class SublayerCut:
    """A rank takes some rows of the matrices that read the residual, and the matching columns of the writer."""

    def __init__(self, matrices: Mapping[str, SizedMatrix], sublayer: SublayerSpec, rank: TensorRank) -> None:
        self.rank = rank
        self._matrices = matrices
        writer_site = sublayer.sites[-1]
        (writer_module,) = writer_site.modules
        self._writer = matrices[writer_module]
        self._writer_transform = self._writer.transform
        self._inner_split = writer_site.input_split
        self._inner_order: Tensor | None = None
        if isinstance(self._inner_split, ChannelSplit):
            self._inner_order, self._writer_transform = _sort_inputs(self._writer.transform)

    def channels(self, split: Split) -> range:
        """The rank's channels. Where it can, it cuts so that no group or Hadamard block is kept twice."""
        return split.cut(self.rank.size, self.rank.index, self._writer.column_step)

    def rows(self, site: Site, projection: Projection) -> Tensor:
        """The stored rows that give the rank's outputs of a projection, in the order in which it needs them.

        It takes the same channels of every expert.
        """
        rows = stored_rows(site, projection)
        if projection.split is None:
            return rows
        by_expert = rows.view(site.num_experts, -1)
        if self._inner_order is not None and projection.split == self._inner_split:
            by_expert = by_expert[:, self._inner_order]
        channels = self.channels(projection.split)
        return by_expert[:, channels.start : channels.stop].flatten()

    def columns(self, site: Site, module: str) -> tuple[slice, InputTransform | None]:
        """The stored columns that the rank needs of a module, and the transform from its inputs to them."""
        if site.input_split is None:
            return slice(None), self._matrices[module].transform
        inputs = self.channels(site.input_split)
        if len(inputs) == site.num_inputs:
            return slice(None), self._writer_transform
        return _cut_inputs(self._writer_transform, site.num_inputs, inputs, self._writer.column_step)

    def held_shape(self, site: Site, module: str) -> tuple[int, int]:
        """The numbers of a module's stored rows and columns that the rank holds."""
        num_rows = 0
        for projection in site.modules[module]:
            num_rows += projection.width if projection.split is None else len(self.channels(projection.split))
        columns, _ = self.columns(site, module)
        return site.num_experts * num_rows, len(range(self._stored_width(site, module))[columns])

    def fraction(self, site: Site, module: str) -> float:
        """The share of a module's stored weights that the rank holds."""
        num_rows, num_columns = self.held_shape(site, module)
        return num_rows / site.shape(module)[0] * num_columns / self._stored_width(site, module)

    def _stored_width(self, site: Site, module: str) -> int:
        transform = self._matrices[module].transform or InputTransform()
        return transform.width(site.num_inputs)


def stored_rows(site: Site, projection: Projection) -> Tensor:
    """[num_experts * width]: the row of its module that gives each output of a projection. `Linear` draws them."""
    module = projection.linear.module
    num_groups = site.num_experts * projection.linear.num_row_groups
    fused = site.modules[module]
    by_group = torch.arange(site.shape(module)[0]).view(num_groups, -1)
    shares = [other.width // projection.linear.num_row_groups for other in fused]
    by_projection: tuple[Tensor, ...] = by_group.split(shares, dim=1)
    rows = by_projection[fused.index(projection)].flatten()
    if projection.head_order:
        rows = rows.view(-1, len(projection.head_order))[:, projection.head_order].flatten()
    return rows


def _sort_inputs(transform: InputTransform | None) -> tuple[Tensor | None, InputTransform | None]:
    """The order in which a transform gathers its inputs, and the transform for inputs that come in that order.

    An act-order matrix's groups are scattered over its inputs, so a rank with any run of them would need every
    group. Independent channels may stand in any order, so the matrices before it are loaded in this one.
    """
    if transform is None or transform.gather is None:
        return None, transform
    is_input = transform.gather >= 0
    order = transform.gather[is_input].long()
    if bool((order.diff() > 0).all()):
        return None, transform
    if is_input.all():
        return order, _unless_identity(replace(transform, gather=None))
    places = is_input.cumsum(0) - 1
    return order, replace(transform, gather=places.where(is_input, -1).int())


def _cut_inputs(
    transform: InputTransform | None, num_inputs: int, inputs: range, step: int
) -> tuple[slice, InputTransform | None]:
    """The stored columns that a rank needs for its `inputs`, and the transform from those inputs to them.

    The rank keeps the whole of every group and Hadamard block that it touches, and feeds zeros for the
    inputs of other ranks. The layer is linear, so the ranks' outputs still add up to the whole.
    """
    whole = transform or InputTransform()
    sources = torch.arange(num_inputs, dtype=torch.int32) if whole.gather is None else whole.gather
    is_owned = (sources >= inputs.start) & (sources < inputs.stop)
    first, last = (int(column) for column in is_owned.nonzero().aminmax())
    columns = slice(first // step * step, min(len(sources), (last // step + 1) * step))

    gather = (sources - inputs.start).where(is_owned, -1)[columns].clone()
    is_in_place = torch.equal(gather, torch.arange(len(inputs), dtype=torch.int32))
    scale = None if whole.scale is None else whole.scale[columns].clone()
    own = InputTransform(gather=None if is_in_place else gather, scale=scale, hadamard=whole.hadamard)
    return columns, _unless_identity(own)


def _unless_identity(transform: InputTransform) -> InputTransform | None:
    if transform.gather is None and transform.scale is None and transform.hadamard == 1:
        return None
    return transform
