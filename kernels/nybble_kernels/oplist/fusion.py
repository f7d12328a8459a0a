"""Kernel fusion: merges neighbours in an op list, by rules that a back end supplies."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from nybble_kernels.oplist.ops import Op
from nybble_kernels.oplist.step import OpList

# Whether anything after a pair of ops reads a tensor. If not, a fused kernel need never store it.
IsUsedLater = Callable[[Tensor], bool]
# The one op that does the work of two neighbours, or None if the back end has no such kernel.
MergeRule = Callable[[Op, Op, IsUsedLater], Op | None]


def fuse(op_list: OpList, merge: MergeRule) -> OpList:
    """The same pass with its neighbours merged. A merged op may merge again, on either side. Nothing is reordered.

    An op whose result nothing reads stays by itself: that is how kernels are timed one by one.
    """
    fused: list[Op] = []
    first_open = 0  # the ops before this one take no neighbour
    for index, op in enumerate(op_list.ops):
        is_used_later = partial(op_list.is_used_after, index=index)
        is_read = any(is_used_later(output) for output in op.outputs)
        while is_read and len(fused) > first_open:
            merged = merge(fused[-1], op, is_used_later)
            if merged is None:
                break
            fused.pop()
            op = merged
        fused.append(op)
        if not is_read:
            first_open = len(fused)
    return OpList(fused, op_list.batch, op_list.result)
