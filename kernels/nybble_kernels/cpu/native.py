"""Finds the extension module that suits this CPU."""

from importlib import import_module
from types import ModuleType


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return list(load_module("portable").supported_isas())


def load_module(isa: str) -> ModuleType:
    return import_module(f"nybble_kernels.cpu._{isa}")
