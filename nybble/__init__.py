"""Quantize language models to a few bits a weight, and run them. Importing this does not import torch."""

from nybble.checkpoints import export, inspect
from nybble.llm import LLM, Completion
from nybble.quantizing import quantize
from nybble_model.errors import NybbleError

__all__ = ["LLM", "Completion", "NybbleError", "export", "inspect", "quantize"]
