"""The CPU's fused ops, and the rules that make them. Fusing changes no bit of any result."""

from dataclasses import dataclass

from torch import Tensor

from nybble_kernels.cpu.lora import LoraProducts, LoraSum
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.fusion import IsUsedLater
from nybble_kernels.oplist.step import is_same, overlaps

MAX_LINEARS = 3  # kMaxTargets in csrc/matmul_int8.h

# The ops for which a row of the result depends on the same row of the inputs alone.
RowOp = (
    ops.Embed
    | ops.Prepare
    | ops.Route
    | ops.Combine
    | ops.Add
    | ops.Multiply
    | ops.Scale
    | ops.ScaleByPosition
    | ops.Clamp
    | ops.SoftCap
    | ops.Concat
    | ops.Norm
    | ops.MeanSquare
    | ops.SplitNorm
    | ops.Activate
    | ops.RotaryAngles
    | ops.Rotate
    | LoraSum
)


@dataclass(frozen=True, eq=False)
class RowChain(ops.Op):
    """Row-wise ops in one job, in which a thread takes a row through all of them while it is in the cache."""

    parts: tuple[RowOp, ...]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(part.out for part in self.parts)


@dataclass(frozen=True, eq=False)
class SharedInputLinears(ops.Op):
    """Matmuls of one 8-bit input in one job, such as q, k and v where their formats differ."""

    parts: tuple[ops.Linear, ...]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(part.out for part in self.parts)


@dataclass(frozen=True, eq=False)
class LinearsWithLora(ops.Op):
    """Matmuls and the products of their adapters, in one job."""

    linears: ops.Linear | SharedInputLinears
    products: LoraProducts

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return *self.linears.outputs, self.products.out


@dataclass(frozen=True, eq=False)
class SharedInputExperts(ops.Op):
    """The experts' gate and up projections, which share the sorting of tokens and the rounding of their input."""

    parts: tuple[ops.ExpertLinear, ops.ExpertLinear]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(part.out for part in self.parts)


def merge(first: ops.Op, second: ops.Op, is_used_later: IsUsedLater) -> ops.Op | None:
    """The CPU's `MergeRule`. Its fused kernels store every result, so later uses do not matter."""
    first_rows, second_rows = _row_ops(first), _row_ops(second)
    if first_rows and second_rows:
        return RowChain(first_rows + second_rows)

    first_linears, second_linears = _int8_linears(first), _int8_linears(second)
    if first_linears and second_linears:
        linears = first_linears + second_linears
        if len(linears) <= MAX_LINEARS and is_same(linears[0].x, linears[-1].x):
            return SharedInputLinears(linears)

    if isinstance(first, ops.Linear | SharedInputLinears) and isinstance(second, LoraProducts):
        is_chained = any(overlaps(output, second.x) for output in first.outputs)
        return None if is_chained else LinearsWithLora(first, second)

    if isinstance(first, ops.ExpertLinear) and isinstance(second, ops.ExpertLinear):
        sizes = {(op.experts.num_experts, op.experts.shape) for op in (first, second)}
        if len(sizes) == 1 and is_same(first.x, second.x) and is_same(first.routes, second.routes):
            return SharedInputExperts((first, second))
    return None


def _row_ops(op: ops.Op) -> tuple[RowOp, ...]:
    if isinstance(op, RowChain):
        return op.parts
    return (op,) if isinstance(op, RowOp) else ()


def _int8_linears(op: ops.Op) -> tuple[ops.Linear, ...]:
    if isinstance(op, SharedInputLinears):
        return op.parts
    return (op,) if isinstance(op, ops.Linear) and op.layer.rounds_inputs else ()
