"""Packs the linear layers of a torch model, after calibrating them on its own inputs if there are any."""

import logging
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from nybble_model.errors import NybbleError
from nybble_model.progress import stage, tracked
from nybble_quantize.calibration.statistics import StatisticsAccumulator
from nybble_quantize.torch_modules.linear import PackedLinear
from nybble_quantize.torch_modules.matrix import PackedMatrix
from nybble_quantize.torch_modules.recipe import ModuleRecipe, fits_packing
from nybble_quantize.torch_modules.swap import M, swapping

log = logging.getLogger(__name__)

_GIVE_BATCHES = "Give a list of the model's inputs, such as [tokenizer(text, return_tensors='pt') for text in texts]."


@torch.no_grad()
def pack_linears(model: M, recipe: ModuleRecipe, calibration: Iterable[Any] | None, *, int8: bool) -> M:
    """Swap the linear layers for packed ones, in place. On an error the model is left as it was."""
    _check_calibration(calibration, recipe)
    with swapping(model) as swapper:
        linears = swapper.linears()
        if not linears:
            raise NybbleError("The model has no dense linear layers.", "Give a model that has not been quantized.")
        formats = recipe.formats(list(linears))
        chosen = {name: linears[name] for name in formats if fits_packing(name, linears[name].weight)}
        accumulators = {} if calibration is None else _calibrate(swapper.root, chosen, calibration)

        for name, layer in tracked("Quantizing layers", chosen.items()):
            inputs = accumulators.pop(name).finish() if name in accumulators else None
            packed = recipe.quantize(layer.weight, formats[name], inputs)
            matrix = PackedMatrix(packed, layer.in_features, layer.weight, int8=int8)
            swapper.replace(layer, PackedLinear(matrix, layer.bias))
    return cast(M, swapper.root)


def _check_calibration(calibration: object, recipe: ModuleRecipe) -> None:
    if calibration is None:
        if recipe.needs_calibration:
            raise NybbleError(f"method={recipe.method!r} needs calibration.", "Give some batches, or use 'auto'.")
        return
    if not recipe.takes_calibration:
        raise NybbleError(f"method={recipe.method!r} uses no calibration.", "Leave it out, or use 'auto'.")
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")  # as a torch Dataset is
    if not is_iterable or isinstance(calibration, str | bytes | Mapping):
        raise NybbleError(f"calibration cannot be a {type(calibration).__name__}.", _GIVE_BATCHES)


def _calibrate(
    model: nn.Module, linears: Mapping[str, nn.Linear], batches: Iterable[Any]
) -> dict[str, StatisticsAccumulator]:
    """Run the batches through the model, and gather the statistics of each linear layer's activations."""
    accumulators: dict[str, StatisticsAccumulator] = {}

    def observe(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        width = arguments[0].shape[-1]
        x = arguments[0].reshape(-1, width).float()
        if len(x) == 0:
            return
        if name not in accumulators:
            accumulators[name] = StatisticsAccumulator(width, x.device)
        accumulators[name].add(nn.functional.normalize(x, dim=1))  # so that no token swamps the others

    with stage("Calibrating"), ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for name, layer in linears.items():
            cleanup.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        for batch in batches:
            _run(model, batch)
    if not accumulators:
        raise NybbleError("The calibration batches reached no linear layer.", "Give at least one, or None.")
    unseen = [name for name in linears if name not in accumulators]
    if unseen:
        log.warning("Calibration never reached %d layers, such as %s. They get none.", len(unseen), unseen[0])
    return accumulators


def _run(model: nn.Module, batch: Any) -> None:
    if hasattr(model, "get_input_embeddings"):  # a transformers model
        batch = _as_transformers_batch(batch)
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, tuple | list):
        model(*batch)
    else:
        model(batch)


def _as_transformers_batch(batch: Any) -> Any:
    """Refuse a batch without tensors, and give one row of token ids the batch axis that it lacks."""
    if isinstance(batch, Tensor):
        return batch[None] if batch.dim() == 1 else batch
    values = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not isinstance(values, tuple | list) or not any(isinstance(value, Tensor) for value in values):
        cause = f"calibration holds {reprlib.repr(batch)}, and this model takes tensors, such as those of token ids."
        raise NybbleError(cause, _GIVE_BATCHES)
    if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", None) == 1:
        return {name: value[None] if isinstance(value, Tensor) else value for name, value in batch.items()}
    return batch
