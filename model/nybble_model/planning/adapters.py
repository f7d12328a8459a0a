"""The room that a rank keeps for LoRA adapters."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nybble_kernels.lora import LoraShape
from nybble_model.architecture.sites import Projection, Site
from nybble_model.architecture.spec import ModelSpec
from nybble_model.planning.cuts import SublayerCut
from nybble_model.planning.sharding import Shard
from nybble_model.planning.sizes import SizedMatrix


class AdapterRoom(NamedTuple):
    """How many adapters a step may mix, and their highest rank."""

    num_slots: int
    max_rank: int


@dataclass(frozen=True, slots=True)
class SharedInput:
    """Neighbours in a site that have the same input transform. Their adapters are one op."""

    site: Site
    projections: tuple[Projection, ...]
    cut: SublayerCut

    def shape(self, room: AdapterRoom) -> LoraShape:
        """The shape of their slots on the rank."""
        _, num_columns = self.cut.held_shape(self.site, self.projections[0].linear.module)
        widths = tuple(len(self.cut.rows(self.site, projection)) for projection in self.projections)
        return LoraShape(room.num_slots, room.max_rank, num_columns, widths)


def shared_inputs(spec: ModelSpec, matrices: Mapping[str, SizedMatrix], shard: Shard) -> Iterator[SharedInput]:
    """All of a shard's projections that take adapters, grouped as `SiteLinear` prepares their inputs."""
    for index in shard.layers:
        for sublayer in spec.layers[index].sublayers:
            cut = SublayerCut(matrices, sublayer, shard.rank)
            for site in sublayer.sites:
                if site.takes_adapters:
                    yield from _by_transform(site, cut)


def adapter_bytes(
    spec: ModelSpec, matrices: Mapping[str, SizedMatrix], shard: Shard, room: AdapterRoom, element_bytes: int
) -> int:
    """The most that a shard's slots take. A back end that rounds its activations keeps adapters in fewer bits."""
    nbytes = 0
    for group in shared_inputs(spec, matrices, shard):
        shapes = group.shape(room).tensor_shapes()
        nbytes += element_bytes * (math.prod(shapes["a"]) + math.prod(shapes["b"])) + 4 * math.prod(shapes["scales"])
    return nbytes


def _by_transform(site: Site, cut: SublayerCut) -> Iterator[SharedInput]:
    def transform_kind(projection: Projection) -> object:
        _, transform = cut.columns(site, projection.linear.module)
        return None if transform is None else transform.kind

    for _, projections in groupby(site.projections, key=transform_kind):
        yield SharedInput(site, tuple(projections), cut)
