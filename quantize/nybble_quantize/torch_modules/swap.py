"""Finds a model's linear layers and puts packed ones in their place."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast, get_args

import torch
from torch import Tensor, nn

from nybble_kernels.weights import DenseWeight
from nybble_model.compute import Activations
from nybble_model.errors import NybbleError, check_choice
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.allocation.schemes import SchemeOptions
from nybble_quantize.allocation.settings import WHOLE_BITS
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.methods.solver import check_finite, oversize_note, quantize_matrices
from nybble_quantize.torch_modules.attention import UnfusedAttention, plain_linear
from nybble_quantize.torch_modules.linear import PackedLinear

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

_CONV1D = "transformers.pytorch_utils.Conv1D"  # by name, since importing it is slow


@torch.no_grad()
def quantize_module(
    model: M,
    bits: int = 4,
    *,
    group_size: int = 64,
    overrides: Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    activations: Activations = "auto",
) -> M:
    """Swap the model's linear layers for packed ones, in place, and return it. On an error it is left as it was.

    `overrides` are written as for `quantize`. Each batch of `calibration` is the model's one argument, a tuple
    of its arguments or a mapping of its keywords. With them, layers are rounded by GPTQ.
    """
    check_choice("bits", bits, WHOLE_BITS)
    check_choice("activations", activations, get_args(Activations))
    if isinstance(overrides, str):
        overrides = [overrides]
    recipe = Recipe(group_size=group_size, overrides=tuple(overrides))
    with swapping(model) as swapper:
        linears = swapper.linears()
        if not linears:
            raise NybbleError("The model has no dense linear layers.", "Give a model that has not been quantized.")
        options = SchemeOptions(recipe, 0, [])
        formats = dict.fromkeys(linears, options.plain(bits)) | options.overridden(list(linears))
        chosen = {name: layer for name, layer in linears.items() if formats[name] is not None}
        for name, layer in list(chosen.items()):
            check_finite(f"{name}.weight", layer.weight)
            note = oversize_note(name, layer.weight)
            if note is not None:
                log.warning(note)
                del chosen[name]
        accumulators = {} if calibration is None else _calibrate(swapper.root, chosen, calibration)

        for name, layer in chosen.items():
            if name in accumulators:
                inputs = accumulators.pop(name).finish()
            else:
                inputs = InputStatistics(energy=torch.ones(layer.in_features, device=layer.weight.device))
            dense = InMemoryWeight(DenseWeight(layer.weight))
            packed, _, _ = quantize_matrices({name: dense}, formats, inputs, recipe.steps)
            swapper.replace(layer, PackedLinear(packed[name], layer.bias, layer.weight, int8=activations != "float"))
    return cast(M, swapper.root)


class ModuleSwapper:
    """Replaces submodules wherever they occur in a model, and puts on `undo` the steps that bring them back."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.root = model
        self._undo = undo

    def linears(self) -> dict[str, nn.Linear]:
        """The plain linear layers, by name. A subclass with its own forward does more, and is left out."""
        return {
            name: module
            for name, module in self.root.named_modules()
            if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        }

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Put `new` in every place that holds `old`, which may be the root."""
        new.train(old.training)
        if old is self.root:
            self.set(self, "root", new)
            return
        places = [name for name, module in self.root.named_modules(remove_duplicate=False) if module is old]
        for place in places:
            parent, _, child = place.rpartition(".")
            self.set(self.root.get_submodule(parent), child, new)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute in a way that can be undone."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def swapping(model: nn.Module) -> Iterator[ModuleSwapper]:
    """A swapper for the model, whose changes are all undone on an error.

    First, the modules that hide a linear layer are replaced by equals that show it.
    """
    with ExitStack() as undo:
        swapper = ModuleSwapper(model, undo)
        for module in list(model.modules()):
            module_type = type(module)
            if isinstance(module, nn.MultiheadAttention):
                if module_type.forward is nn.MultiheadAttention.forward:
                    swapper.replace(module, UnfusedAttention(module))
                else:
                    log.warning("%s has its own forward, so its input projections stay dense.", module_type.__name__)
            elif isinstance(module, nn.TransformerEncoder):
                swapper.set(module, "use_nested_tensor", False)  # that path needs dense weights
            elif f"{module_type.__module__}.{module_type.__name__}" == _CONV1D:
                swapper.replace(module, plain_linear(module.get_parameter("weight").T, module.get_parameter("bias")))
        yield swapper
        undo.pop_all()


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
        accumulators[name].add(x)

    with ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for name, layer in linears.items():
            cleanup.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            elif isinstance(batch, tuple | list):
                model(*batch)
            else:
                model(batch)
    if not accumulators:
        raise NybbleError("The calibration batches reached no linear layer.", "Give at least one, or None.")
    unseen = [name for name in linears if name not in accumulators]
    if unseen:
        log.warning("Calibration never reached %d layers, such as %s. They get none.", len(unseen), unseen[0])
    return accumulators
