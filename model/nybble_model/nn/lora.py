"""LoRA adapters on one rank's shard of a decoder.

An adapter is cut as its matrix is: a rank takes the same rows of B and the same columns of A. Where the ranks' outputs
are summed, so are their adapters', and no further collective is needed.

A is trained on a layer's input before our transform. It is stored with the inverse of that transform folded in, and
reads what the matmul reads. The decoder's other ops, and so their fusions and their bits, stay as they are without it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.lora import LoraSlots, PackedLora
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.transform import InputTransform
from nybble_model.adapters.weights import Adapter, LoraFactors
from nybble_model.architecture.sites import Projection
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.adapters import AdapterRoom, SharedInput, shared_inputs
from nybble_model.planning.sharding import Shard


@dataclass(frozen=True, slots=True)
class PackedAdapter:
    """A rank's part of an adapter, on the host and ready to be copied into a slot."""

    projections: dict[Projection, PackedLora]

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self.projections.values())


class _Part:
    """What the rank holds of one projection's stored matrix."""

    def __init__(self, group: SharedInput, projection: Projection, transform: InputTransform | None) -> None:
        self.projection = projection
        self._rows = group.cut.rows(group.site, projection).cpu()
        self._columns, _ = group.cut.columns(group.site, projection.linear.module)
        self._transform = None if transform is None else transform.to(torch.device("cpu"))

    def of(self, factors: LoraFactors) -> tuple[Tensor, Tensor]:
        """The same part of an adapter: A for the transformed input, and B with its scale. Both are fp32."""
        a = factors.a.float()
        if self._transform is not None:
            a = ReferenceBackend().prepare(a, _inverse_transposed(self._transform))
        return a[:, self._columns], factors.scale * factors.b[self._rows].float()


class DecoderAdapters:
    """The slots of all of a shard's sites. A `Decoder` calls it as its `AddAdapters`.

    Before a step, the caller writes each token's slot to `token_slots`.
    """

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, shard: Shard, room: AdapterRoom, max_tokens: int
    ) -> None:
        self._ops = ops
        self.token_slots = torch.zeros(max_tokens, dtype=torch.int32, device=ops.device)
        self._groups: dict[Projection, tuple[LoraSlots, list[_Part]]] = {}  # by the first projection of each
        for group in shared_inputs(weights.layout.spec, weights.matrices, shard):
            matrices = [weights.matrices[projection.linear.module] for projection in group.projections]
            is_packed = all(matrix.column_step > 1 for matrix in matrices)  # only a dense one can be cut anywhere
            slots = ops.new_lora(group.shape(room), beside_packed=is_packed)
            parts = [
                _Part(group, own, matrix.transform) for own, matrix in zip(group.projections, matrices, strict=True)
            ]
            self._groups[group.projections[0]] = slots, parts
        self.nbytes = sum(slots.nbytes for slots, _ in self._groups.values())

    def __call__(self, first: Projection, x: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        slots, _ = self._groups[first]
        return list(self._ops.add_lora(x, outputs, slots, self.token_slots).split(list(slots.shape.widths), dim=1))

    def pack(self, adapter: Adapter) -> PackedAdapter:
        """Cut an adapter for this rank, and convert it for the back end."""
        return PackedAdapter(dict(self._packed_projections(adapter)))

    def write(self, slot: int, adapter: PackedAdapter) -> None:
        """Copy an adapter into a slot. No buffer moves, so a captured step sees it."""
        for slots, parts in self._groups.values():
            slots.write(slot, [adapter.projections.get(part.projection) for part in parts])

    def _packed_projections(self, adapter: Adapter) -> Iterator[tuple[Projection, PackedLora]]:
        for slots, parts in self._groups.values():
            for part in parts:
                factors = adapter.modules.get(part.projection.linear.module)
                if factors is not None:
                    yield part.projection, slots.pack(*part.of(factors))


def _inverse_transposed(transform: InputTransform) -> InputTransform:
    """The transform of rows that keeps their products with transformed inputs. All but its scale is orthogonal."""
    if transform.scale is None:
        return transform
    return replace(transform, scale=transform.scale.reciprocal().where(transform.scale != 0, 0))
