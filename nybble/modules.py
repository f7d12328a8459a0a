"""`quantize_module` and `load_module`, which give any torch model packed layers. Importing this imports torch."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from nybble_model.compute import Activations
from nybble_model.declared_types import check_declared_type
from nybble_model.errors import check_path
from nybble_model.progress import reporting
from nybble_quantize.job.recipe import Method
from nybble_quantize.torch_modules.files import restore_module
from nybble_quantize.torch_modules.quantizer import pack_linears
from nybble_quantize.torch_modules.recipe import ModuleRecipe, rounds_activations
from nybble_quantize.torch_modules.swap import M


def quantize_module(
    model: M,
    bits: int = 4,
    *,
    group_size: int = 64,
    method: Method = "auto",
    overrides: Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    activations: Activations = "auto",
    progress: bool = True,
) -> M:
    """Swap the model's linear layers for packed ones, in place, and return it. On an error it is left as it was.

    `method` and `overrides` are written as for `quantize`. Each batch of `calibration` is the model's one argument,
    a tuple of its arguments or a mapping of its keywords. `gptq` and `awq` need them, and `auto` loses less with them.
    """
    check_declared_type("model", model, nn.Module)
    check_declared_type("progress", progress, bool)
    recipe = ModuleRecipe.from_arguments(bits=bits, group_size=group_size, method=method, overrides=overrides)
    int8 = rounds_activations(activations)
    with reporting("Quantizing", quiet=not progress):
        model = pack_linears(model, recipe, calibration, int8=int8)
    _enable_save_pretrained(model, activations=activations, **asdict(recipe))
    return model


def load_module(model: M, path: str | Path, *, activations: Activations = "auto") -> M:
    """Fill `model`, a dense one of the same architecture, from what `save_module` wrote, and return it."""
    check_declared_type("model", model, nn.Module)
    model = restore_module(model, check_path("path", path), int8=rounds_activations(activations))
    _enable_save_pretrained(model, activations=activations)
    return model


def _enable_save_pretrained(model: nn.Module, **settings: Any) -> None:
    """Let each transformers model in `model` save its packed layers, with `settings` as its `quantization_config`."""
    for module in model.modules():
        if "all_tied_weights_keys" in vars(module):  # a PreTrainedModel, told without the slow import of transformers
            from nybble.hf.quantizer import NybbleQuantizer

            NybbleQuantizer.attach(module, settings)
