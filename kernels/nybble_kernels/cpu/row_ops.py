"""Translates the row-wise ops into those of csrc/row_ops.h."""

from functools import partial
from types import ModuleType
from typing import Any, assert_never

import torch

from nybble_kernels.backend import ClampedSwiglu
from nybble_kernels.cpu.fusion import RowOp
from nybble_kernels.cpu.lora import LoraSum, bind_sum
from nybble_kernels.cpu.native import address, as_rows
from nybble_kernels.oplist import ops


def bind_row_op(native: ModuleType, op: RowOp) -> Any:
    """The native form of an op whose tensors, the result included, are real."""
    rows = partial(as_rows, native)
    floats, indices = partial(address, dtype=torch.float32), partial(address, dtype=torch.int32)
    out = rows(op.out)
    match op:
        case ops.Embed():
            return native.embed(indices(op.ids), op.table.panels, op.first_id, out)
        case ops.Prepare(transform=transform):
            assert transform.gather is None or transform.gather.max() < op.x.shape[1]
            gather, scale = indices(transform.gather), floats(transform.scale)
            return native.prepare(rows(op.x), gather, scale, transform.hadamard, out)
        case ops.Route(routing=routing):
            return native.route(
                rows(op.logits),
                routing.scoring == "softmax",
                routing.top_k,
                routing.normalize,
                routing.scale,
                routing.num_groups,
                routing.top_groups,
                floats(routing.selection_bias),
                floats(routing.expert_scales),
                out,
            )
        case ops.Combine():
            return native.combine(rows(op.y), rows(op.routes), out)
        case ops.Add():
            return native.add(rows(op.x), rows(op.y), out)
        case ops.Multiply():
            return native.multiply(rows(op.x), rows(op.y), out)
        case ops.Scale():
            return native.scale(rows(op.x), op.factor, out)
        case ops.ScaleByPosition():
            return native.scale_by_position(rows(op.x), indices(op.positions), op.beta, op.period, out)
        case ops.Clamp():
            return native.clamp(rows(op.x), op.limit, out)
        case ops.SoftCap():
            return native.soft_cap(rows(op.x), op.cap, out)
        case ops.Concat():
            return native.concat(rows(op.x), rows(op.y), out)
        case ops.Norm():
            return native.norm(rows(op.x), floats(op.weight), floats(op.bias), len(op.weight), op.eps, op.center, out)
        case ops.MeanSquare():
            return native.mean_square(rows(op.x), op.full_width, out)
        case ops.SplitNorm():
            return native.split_norm(rows(op.x), rows(op.mean_square), floats(op.weight), op.eps, out)
        case ops.Activate(kind=kind):
            times = None if op.times is None else rows(op.times)
            if isinstance(kind, ClampedSwiglu):
                return native.clamped_swiglu(rows(op.x), times, kind.alpha, kind.limit, out)
            return native.activate(rows(op.x), native.Activation[kind], times, out)
        case ops.RotaryAngles():
            return native.rotary_angles(indices(op.positions), floats(op.frequencies), op.gain, out)
        case ops.Rotate():
            return native.rotate(rows(op.x), rows(op.angles), op.head_dim, out)
        case LoraSum():
            return bind_sum(native, op)
        case _:
            assert_never(op)
