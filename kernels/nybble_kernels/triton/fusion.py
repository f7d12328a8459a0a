"""The GPU's fused ops, and the rules that make them. Each saves a launch and a round trip through memory."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Experts
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.fusion import IsUsedLater, fuse
from nybble_kernels.oplist.step import OpList, is_same, overlaps, placeholder
from nybble_kernels.routing import Routing
from nybble_kernels.triton.context_parts import MAX_MERGED_HADAMARD
from nybble_kernels.triton.dense import is_router
from nybble_kernels.triton.layers import PackedLayer
from nybble_kernels.triton.norm import can_transform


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
class RotateAttend(ops.Op):
    """Attention with the rotation of its queries and keys, which happens as the cache is written."""

    rotate_q: ops.Rotate
    rotate_k: ops.Rotate | None  # None if it shares another layer's cache
    attention: ops.Attention

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.attention.out,)


@dataclass(frozen=True, eq=False)
class RotatePair(ops.Op):
    """Two rotations by the same angles, which an attention after them can take in. By itself it saves nothing."""

    first: ops.Rotate
    second: ops.Rotate

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.first.out, self.second.out


@dataclass(frozen=True, eq=False)
class Convolve(ops.Primitive):
    """A convolution with the concatenations that make its input, or the activation function after it, or both."""

    parts: tuple[Tensor, ...]  # side by side, they are `conv.x`
    conv: ops.CausalConv
    kind: Activation | None


@dataclass(frozen=True, eq=False)
class ThenPrepare(ops.Op):
    """An op and the input transform of its last result, which is itself never stored."""

    first: ops.Op
    prepare: ops.Prepare

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return *self.first.outputs[:-1], self.prepare.out


@dataclass(frozen=True, eq=False)
class RouteTokens(ops.Primitive):
    """A `Route` with a row for each of the step's tokens, whose positions tell which are padding."""

    logits: Tensor
    routing: Routing
    positions: Tensor


@dataclass(frozen=True, eq=False)
class SortChoices(ops.Primitive):
    """The sort by expert that the grouped matmuls on some routes share."""

    routes: Tensor
    num_experts: int


@dataclass(frozen=True, eq=False)
class GroupedLinear(ops.Primitive):
    """An `ExpertLinear` after its `SortChoices`."""

    x: Tensor
    experts: Experts[Any]
    routes: Tensor
    order: Tensor
    is_first: bool  # on these routes. The kernel just before a later one cannot be what writes them.


@dataclass(frozen=True, eq=False)
class AfterLinears(ops.Op):
    """Matmuls and the only op that reads their results, which adds up the splits of K itself."""

    linears: tuple[ops.Linear | GroupedLinear, ...]
    reader: ops.Op

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.reader.outputs


def fuse_for_gpu(op_list: OpList) -> OpList:
    """The list with its neighbours merged. Matmuls join their readers last, when those are whole."""
    return fuse(fuse(_share_sorts(_mark_token_routes(op_list)), _merge), _merge_linear)


def _mark_token_routes(op_list: OpList) -> OpList:
    """The list with the step's positions given to each `Route` that works on its tokens."""
    marked, positions = list(op_list.ops), op_list.batch.positions
    for index, op in enumerate(marked):
        if isinstance(op, ops.LogitRows):
            break
        if isinstance(op, ops.Route) and len(op.logits) == len(positions):
            marked[index] = RouteTokens(op.logits, op.routing, positions, out=op.out)
    return OpList(marked, op_list.batch, op_list.result)


def _share_sorts(op_list: OpList) -> OpList:
    """The list with one sort for each run of `ExpertLinear` on the same routes."""
    shared: list[ops.Op] = []
    sort: SortChoices | None = None
    for op in op_list.ops:
        if isinstance(op, ops.Communicate) and sort is not None and overlaps(op.x, sort.routes):
            sort = None
        if not isinstance(op, ops.ExpertLinear):
            shared.append(op)
            continue
        if sort is None or not is_same(sort.routes, op.routes) or sort.num_experts != op.experts.num_experts:
            sort = SortChoices(op.routes, op.experts.num_experts, out=placeholder((0,), torch.int32))
            shared.append(sort)
        shared.append(GroupedLinear(op.x, op.experts, op.routes, sort.out, shared[-1] is sort, out=op.out))
    return OpList(shared, op_list.batch, op_list.result)


def _merge(first: ops.Op, second: ops.Op, is_used_later: IsUsedLater) -> ops.Op | None:
    match first, second:
        case ops.Add() as add, ops.Norm() as norm if is_same(add.out, norm.x):
            return AddNorm(x=add.y, factor=None, residual=add.x, norm=norm)
        case ops.Scale() as scale, AddNorm() as add_norm if not is_used_later(scale.out):
            return _scale_into(scale, add_norm)
        case ops.Rotate() as one, ops.Rotate() as other if _rotate_alike(one, other):
            return RotatePair(one, other)
        case RotatePair() as pair, ops.Attention() as attention if not any(map(is_used_later, pair.outputs)):
            return _rotate_into(pair, attention)
        case ops.Rotate() as rotate, ops.Attention(k=None) as attention if not is_used_later(rotate.out):
            is_its_own = is_same(rotate.out, attention.q) and rotate.head_dim == attention.cache.head_dim
            return RotateAttend(rotate, None, attention) if is_its_own else None
        case ops.Concat() as concat, (ops.CausalConv() | Convolve()) as conv if not is_used_later(concat.out):
            return _concat_into(concat, _as_fused(conv))
        case (ops.CausalConv() | Convolve()) as conv, ops.Activate() as activate if not is_used_later(conv.out):
            return _activate_after(_as_fused(conv), activate)
        case _, ops.Prepare() as prepare if _can_prepare(first, prepare) and not is_used_later(prepare.x):
            return ThenPrepare(first, prepare)
    return None


def _scale_into(scale: ops.Scale, add_norm: AddNorm) -> AddNorm | None:
    """The kernel can scale either term of its sum, but only one, and only once."""
    if add_norm.factor is not None:
        return None
    for scaled, other in ((add_norm.x, add_norm.residual), (add_norm.residual, add_norm.x)):
        if is_same(scale.out, scaled) and not overlaps(scale.out, other):
            return AddNorm(x=scale.x, factor=scale.factor, residual=other, norm=add_norm.norm)
    return None


def _rotate_alike(first: ops.Rotate, second: ops.Rotate) -> bool:
    is_chained = overlaps(first.out, second.x)
    return is_same(first.angles, second.angles) and first.head_dim == second.head_dim and not is_chained


def _rotate_into(pair: RotatePair, attention: ops.Attention) -> RotateAttend | None:
    if attention.k is None or attention.v is None:
        return None
    are_its_own = is_same(pair.first.out, attention.q) and is_same(pair.second.out, attention.k)
    are_also_values = any(overlaps(rotated, attention.v) for rotated in pair.outputs)
    if not are_its_own or are_also_values or pair.first.head_dim != attention.cache.head_dim:
        return None
    return RotateAttend(pair.first, pair.second, attention)


def _as_fused(conv: ops.CausalConv | Convolve) -> Convolve:
    return conv if isinstance(conv, Convolve) else Convolve((conv.x,), conv, None, out=conv.out)


def _concat_into(concat: ops.Concat, fused: Convolve) -> Convolve | None:
    """The kernel reads each part where it lies. Neighbouring columns of one matmul's result are one part."""
    first, *others = fused.parts
    if not is_same(concat.out, first) or any(overlaps(concat.out, part) for part in others):
        return None
    parts = [concat.x]
    for part in (concat.y, *others):
        last = parts[-1]
        if overlaps(last, part) and last.storage_offset() + last.shape[1] == part.storage_offset():
            parts[-1] = last.as_strided((len(last), last.shape[1] + part.shape[1]), last.stride())
        else:
            parts.append(part)
    return replace(fused, parts=tuple(parts))


def _activate_after(fused: Convolve, activate: ops.Activate) -> Convolve | None:
    is_plain = activate.times is None and fused.kind is None and is_same(fused.out, activate.x)
    if not is_plain or not isinstance(activate.kind, str):
        return None
    return replace(fused, kind=activate.kind, out=activate.out)


def _can_prepare(op: ops.Op, prepare: ops.Prepare) -> bool:
    match op:
        case ops.Activate():
            has_kernel = True
        case (ops.Norm() as norm) | AddNorm(norm=norm):
            has_kernel = can_transform(norm, prepare.transform)
        case ops.Attention() | RotateAttend():
            has_kernel = prepare.transform.hadamard <= MAX_MERGED_HADAMARD
        case _:
            return False
    return has_kernel and is_same(op.outputs[-1], prepare.x)


def _merge_linear(first: ops.Op, second: ops.Op, is_used_later: IsUsedLater) -> ops.Op | None:
    if not isinstance(first, ops.Linear | GroupedLinear) or is_used_later(first.out):
        return None
    if isinstance(first, ops.Linear) and not _may_split(first):
        return None
    joined = second if isinstance(second, AfterLinears) else AfterLinears((), second)
    is_chained = any(overlaps(first.out, x) for linear in joined.linears for x in linear.tensors())
    if is_chained or not _takes_splits(joined.reader, first.out):
        return None
    return replace(joined, linears=(first, *joined.linears))


def _may_split(linear: ops.Linear) -> bool:
    return isinstance(linear.layer, PackedLayer) or is_router(linear.layer, linear.out.dtype)


def _takes_splits(op: ops.Op, x: Tensor) -> bool:
    """Whether the op reads x, and can take it in splits wherever it does."""
    if isinstance(op, ops.AddLora):
        return any(overlaps(x, y) for y in op.ys) and not overlaps(x, op.x)
    if x.dtype == torch.float32:
        return isinstance(op, ops.Route | RouteTokens) and overlaps(x, op.logits)
    match op:
        case ops.Combine():
            return overlaps(x, op.y)
        case ThenPrepare():
            return _takes_splits(op.first, x)
        case AddNorm():
            return overlaps(x, op.x) and not overlaps(x, op.residual)
        case ops.Norm() | ops.Prepare() | ops.Activate() | ops.Attention() | RotateAttend():
            return any(overlaps(x, tensor) for tensor in op.tensors())
    return False
