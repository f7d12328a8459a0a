"""Translates the op of LoRA adapters into the kernel of csrc/lora.h."""

from types import ModuleType
from typing import Any

import torch

from nybble_kernels.cpu.native import address, as_rows, element_format
from nybble_kernels.lora import PANEL
from nybble_kernels.oplist import ops


def append_lora(native: ModuleType, program: Any, op: ops.AddLora) -> None:
    """Add an op whose tensors, the result included, are real to a native program."""
    assert native.LORA_PANEL == PANEL
    lora = op.lora
    native.add_lora(
        program,
        as_rows(native, op.x),
        [as_rows(native, y) for y in op.ys],
        as_rows(native, op.out),
        element_format(native, lora.a.dtype),
        address(lora.a, lora.a.dtype),
        address(lora.b, lora.a.dtype),
        address(lora.scales, torch.float32),
        address(lora.ranks, torch.int32),
        lora.scales.shape[2],
        address(op.token_slots, torch.int32),
    )
