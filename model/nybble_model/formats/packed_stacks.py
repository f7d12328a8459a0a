"""Presents experts that another tool quantized as stacked matrices. Their codes stay as they are.

The kernels take one format and one input transform for a stack, so its experts must agree on both.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.architecture.expert_storage import Fused, PerExpert
from nybble_model.architecture.experts import Stack
from nybble_model.errors import NybbleError
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.repack import Repacked, RowReader
from nybble_model.formats.stacks import ReadExpert, expert_runs
from nybble_model.storage.tensor_store import StoredTensor

_USE_ANOTHER = "Use a copy whose experts are all quantized alike, or quantize the original with `nybble quantize`."


def stack_experts(stack: Stack, place: PerExpert, found: Sequence[LazyWeight | None]) -> Repacked | None:
    """Join the matrices that a reader found for each expert. None stands for a dense one, and for a dense stack."""
    if all(matrix is None for matrix in found):
        return None
    experts = _alike_experts(place, found)
    first = experts[0]
    has_zeros = any(expert.zeros is not None for expert in experts)
    zeros = [expert.zeros or _middle_zeros(expert.grouping) for expert in experts]
    return Repacked(
        stack.module,
        replace(first.grouping, shape=stack.shape, has_zeros=has_zeros),
        codes=stacked_rows(stack, lambda expert, rows: experts[expert].codes(rows)),
        scales=stacked_rows(stack, lambda expert, rows: experts[expert].scales(rows)),
        zeros=stacked_rows(stack, lambda expert, rows: zeros[expert](rows)) if has_zeros else None,
        table=first.table,
        has_fp16_scales=all(expert.has_fp16_scales for expert in experts),
        num_experts=stack.num_experts,
    )


def stacked_rows(stack: Stack, read_expert: ReadExpert) -> RowReader:
    """The reader of a stack's rows, which reads only the experts that they belong to."""

    def read(rows: slice) -> Tensor:
        runs = list(expert_runs(range(stack.shape[0])[rows], stack.expert_shape[0]))
        if not runs:
            return read_expert(0, slice(0))
        return torch.cat([read_expert(expert, own_rows) for expert, own_rows in runs])

    return read


def fused_rows(
    stack: Stack,
    place: Fused,
    tensor: StoredTensor,
    *,
    decode: Callable[[Tensor], Tensor],
    tile_rows: int = 1,
) -> RowReader:
    """The reader of a stack's codes or scales in a fused tensor.

    `decode` turns one expert's part of the tensor into a matrix with a row for each `tile_rows` of its outputs.
    """
    width = stack.expert_shape[0]
    outputs = torch.arange(place.num_projections * width)[place.outputs(width)]

    def read_expert(expert: int, rows: slice) -> Tensor:
        (values,) = tensor.read(slice(expert, expert + 1))
        return decode(values).index_select(0, outputs[rows] // tile_rows)

    return stacked_rows(stack, read_expert)


def _alike_experts(place: PerExpert, found: Sequence[LazyWeight | None]) -> list[Repacked]:
    """The experts' matrices, if they can be stacked."""
    experts: list[Repacked] = []
    for index, matrix in enumerate(found):
        module = place.module(index)
        if matrix is None:
            raise NybbleError(f"{module} is not quantized, but other experts of its layer are.", _USE_ANOTHER)
        if not isinstance(matrix, Repacked):
            raise NybbleError(f"{module} is quantized in a way that nybble does not read for experts.", _USE_ANOTHER)
        experts.append(matrix)
        first = experts[0]
        own_format, first_format = _describe(matrix.grouping), _describe(first.grouping)
        if own_format != first_format:
            cause = f"{module} has {own_format}, but {place.module(0)} has {first_format}."
            raise NybbleError(f"{cause} nybble needs one format for a projection of a layer's experts.", _USE_ANOTHER)
        if not _are_equal(matrix.table, first.table):
            raise NybbleError(f"{module} has another codebook than {place.module(0)}.", _USE_ANOTHER)
        if not _are_equal(matrix.grouping.order, first.grouping.order):
            raise NybbleError(
                f"{module} has act-order groups of its own, and nybble needs one order for a layer's experts.",
                "Use a copy made without act-order (desc_act), or with static groups, or quantize the original.",
            )
    return experts


def _describe(grouping: Grouping) -> str:
    """All that one module's format can differ in from another's of the same checkpoint, but for its zero points."""
    kind = "codebook entries" if grouping.is_codebook else "integers"
    return f"{grouping.bits}-bit {kind} in groups of {min(grouping.group_size, grouping.num_stored)}"


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _middle_zeros(grouping: Grouping) -> RowReader:
    """The zero points of a symmetric expert, for a stack in which others have their own."""
    num_groups = ceil_div(grouping.num_stored, grouping.group_size)

    def read(rows: slice) -> Tensor:
        num_rows = len(range(grouping.shape[0])[rows])
        return torch.full((num_rows, num_groups), 2 ** (grouping.bits - 1), dtype=torch.uint8)

    return read
