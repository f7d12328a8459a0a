"""The GPU's fused ops, and the rules that make them. Each saves a launch and a round trip through memory."""

from dataclasses import dataclass

from torch import Tensor

from nybble_kernels.oplist import ops
from nybble_kernels.oplist.fusion import IsUsedLater
from nybble_kernels.oplist.step import is_same, overlaps


@dataclass(frozen=True, eq=False)
class AddNorm(ops.Op):
    """A residual sum and the norm after it. The sum is `residual + factor * x`, and is `norm.x`."""

    x: Tensor
    factor: float | None  # None until a `Scale` has been merged in
    residual: Tensor
    norm: ops.Norm

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.norm.x, self.norm.out


@dataclass(frozen=True, eq=False)
class ActivatePrepare(ops.Op):
    """An activation function and the input transform after it. The activations between them are never stored."""

    activate: ops.Activate
    prepare: ops.Prepare

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.prepare.out,)


def merge(first: ops.Op, second: ops.Op, is_used_later: IsUsedLater) -> ops.Op | None:
    """The GPU's `MergeRule`."""
    if isinstance(first, ops.Add) and isinstance(second, ops.Norm) and is_same(first.out, second.x):
        return AddNorm(x=first.y, factor=None, residual=first.x, norm=second)

    if isinstance(first, ops.Scale) and isinstance(second, AddNorm) and not is_used_later(first.out):
        return _scale_into(first, second)

    if isinstance(first, ops.Activate) and isinstance(second, ops.Prepare) and not is_used_later(first.out):
        return ActivatePrepare(first, second) if is_same(first.out, second.x) else None
    return None


def _scale_into(scale: ops.Scale, add_norm: AddNorm) -> AddNorm | None:
    """The kernel can scale either term of its sum, but only one, and only once."""
    if add_norm.factor is not None:
        return None
    for scaled, other in ((add_norm.x, add_norm.residual), (add_norm.residual, add_norm.x)):
        if is_same(scale.out, scaled) and not overlaps(scale.out, other):
            return AddNorm(x=scale.x, factor=scale.factor, residual=other, norm=add_norm.norm)
    return None
