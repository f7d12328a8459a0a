"""Finds the extension module that suits this CPU, and passes tensors to it."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.packing import round_up

_FORMATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return list(load_module("portable").supported_isas())


def has_dot_instructions() -> bool:
    """Whether this CPU can run more than the portable kernels, which are much slower than the others."""
    return supported_isas()[0] != "portable"


def load_module(isa: str) -> ModuleType:
    """The kernels compiled for that instruction set."""
    return import_module(f"nybble_kernels.cpu._{isa}")


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """The address of a contiguous tensor that must have that type, or 0 for None."""
    if tensor is None:
        return 0
    assert tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def as_rows(native: ModuleType, x: Tensor) -> Any:
    """The native view of fp32 activations with any row stride."""
    assert x.dtype == torch.float32 and x.is_cpu and x.stride(1) == 1
    return native.Rows(x.data_ptr(), x.stride(0), x.shape[1])


def element_format(native: ModuleType, dtype: torch.dtype) -> Any:
    """The native name of an element type."""
    return native.Format[_FORMATS[dtype]]


def padded_width(native: ModuleType, width: int) -> int:
    """The width up to which a matmul reads biases and writes results, since its tiles take whole panels."""
    return round_up(width, native.ROW_PADDING)
