"""Finds the extension module that suits this CPU."""

from importlib import import_module
from types import ModuleType


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return list(load_module("portable").supported_isas())


def has_dot_instructions() -> bool:
    """Whether this CPU can run more than the portable kernels, which are much slower than the others."""
    return supported_isas()[0] != "portable"


def load_module(isa: str) -> ModuleType:
    """The kernels compiled for that instruction set."""
    return import_module(f"nybble_kernels.cpu._{isa}")
