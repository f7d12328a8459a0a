"""The CPU's two halves of `AddLora`, and their kernels in csrc/lora.h.

The products join the matmul before them, and the sum joins the row-wise ops after it.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.cpu.native import address, as_rows, element_format
from nybble_kernels.lora import PANEL, LoraSlots
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.step import OpList, placeholder


@dataclass(frozen=True, eq=False)
class LoraProducts(ops.Primitive):
    """B @ (A @ x) for each projection. Where a token's adapter has none, the result holds anything."""

    x: Tensor
    lora: LoraSlots
    token_slots: Tensor


@dataclass(frozen=True, eq=False)
class LoraSum(ops.Primitive):
    """The projections side by side, each plus its product if there is one."""

    ys: tuple[Tensor, ...]
    products: Tensor
    lora: LoraSlots
    token_slots: Tensor


def halves(op: ops.AddLora, products: Tensor) -> tuple[LoraProducts, LoraSum]:
    """The two ops that do its work, through `products`, which may be its own result."""
    first = LoraProducts(op.x, op.lora, op.token_slots, out=products)
    return first, LoraSum(op.ys, products, op.lora, op.token_slots, out=op.out)


def split_lora(op_list: OpList) -> OpList:
    """The same pass with each `AddLora` in its halves."""
    split: list[ops.Op] = []
    for op in op_list.ops:
        split += halves(op, placeholder(op.out.shape, op.out.dtype)) if isinstance(op, ops.AddLora) else [op]
    return OpList(split, op_list.batch, op_list.result)


def bind_products(native: ModuleType, op: LoraProducts) -> Any:
    """The native side work of an op whose tensors, the result included, are real."""
    assert native.LORA_PANEL == PANEL
    lora = op.lora
    return native.lora_products(
        as_rows(native, op.x),
        list(lora.shape.widths),
        element_format(native, lora.a.dtype),
        address(lora.a, lora.a.dtype),
        address(lora.b, lora.a.dtype),
        address(lora.scales, torch.float32),
        lora.scales.shape[2],
        _ranks(native, op),
        as_rows(native, op.out),
    )


def bind_sum(native: ModuleType, op: LoraSum) -> Any:
    """The native row op of one whose tensors are real."""
    ys = [as_rows(native, y) for y in op.ys]
    return native.lora_sum(ys, as_rows(native, op.products), _ranks(native, op), as_rows(native, op.out))


def _ranks(native: ModuleType, op: LoraProducts | LoraSum) -> Any:
    ranks = op.lora.ranks
    return native.LoraRanks(address(op.token_slots, torch.int32), address(ranks, torch.int32), ranks.shape[1])
