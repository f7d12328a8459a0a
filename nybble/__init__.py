"""Quantize language models to a few bits a weight, and run them. Importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from nybble.comparing import compare
from nybble.comparison.table import Comparison
from nybble.completion import Completion, ToolCall
from nybble.evaluating import evaluate
from nybble.exporting import export
from nybble.inspecting import inspect
from nybble.llm import LLM
from nybble.pushing import push
from nybble.quantizing import quantize
from nybble.sensitivities.measure import sensitivity
from nybble.sensitivities.table import Sensitivities
from nybble_model.errors import NybbleError
from nybble_server.text.prompt_logprobs import Logprob

if TYPE_CHECKING:
    from nybble.modules import load_module, quantize_module
    from nybble_quantize.torch_modules.files import save_module

__all__ = [
    "LLM",
    "Comparison",
    "Completion",
    "Logprob",
    "NybbleError",
    "Sensitivities",
    "ToolCall",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load_module",
    "push",
    "quantize",
    "quantize_module",
    "save_module",
    "sensitivity",
]

# These import torch, so each is imported from its module when it is first used.
_LAZY_MODULES = {
    "quantize_module": "nybble.modules",
    "save_module": "nybble_quantize.torch_modules.files",
    "load_module": "nybble.modules",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'nybble' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
