"""Quantize language models to a few bits a weight, and run them. Importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from nybble.checkpoints import export, inspect
from nybble.llm import LLM, Completion
from nybble.quantizing import evaluate, quantize
from nybble_model.errors import NybbleError

if TYPE_CHECKING:
    from nybble_quantize.torch_modules.files import load_module, save_module
    from nybble_quantize.torch_modules.swap import quantize_module

__all__ = [
    "LLM",
    "Completion",
    "NybbleError",
    "evaluate",
    "export",
    "inspect",
    "load_module",
    "quantize",
    "quantize_module",
    "save_module",
]

_NEED_TORCH = {"quantize_module": "swap", "save_module": "files", "load_module": "files"}


def __getattr__(name: str) -> object:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'nybble' has no attribute {name!r}")
    return getattr(import_module(f"nybble_quantize.torch_modules.{_NEED_TORCH[name]}"), name)
