"""Finds a model's linear layers and puts packed ones in their place."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from nybble_model.compute import Activations
from nybble_model.declared_types import check_declared_type
from nybble_model.errors import NybbleError
from nybble_model.progress import reporting, stage, tracked
from nybble_quantize.calibration.statistics import StatisticsAccumulator
from nybble_quantize.job.recipe import Method
from nybble_quantize.torch_modules.attention import UnfusedAttention, plain_linear
from nybble_quantize.torch_modules.linear import PackedLinear
from nybble_quantize.torch_modules.matrix import PackedMatrix
from nybble_quantize.torch_modules.recipe import ModuleRecipe, fits_packing, rounds_activations

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

# By name, since importing them is slow.
_CONV1D = "transformers.pytorch_utils.Conv1D"
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # its own forward computes the same
_GIVE_BATCHES = "Give a list of the model's inputs, such as [tokenizer(text, return_tensors='pt') for text in texts]."


@torch.no_grad()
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
    _check_calibration(calibration, recipe)
    with reporting("Quantizing", quiet=not progress), swapping(model) as swapper:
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


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module is an nn.Linear and no more. A subclass with its own forward does more."""
    if not isinstance(module, nn.Linear):
        return False
    return type(module).forward is nn.Linear.forward or _class_name(module) == _FALCON_LINEAR


def is_conv1d(module: nn.Module) -> bool:
    """Whether a module is transformers' Conv1D: a linear layer whose weight is [K, N]."""
    return _class_name(module) == _CONV1D


class ModuleSwapper:
    """Replaces submodules wherever they occur in a model, and puts on `undo` the steps that bring them back."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.root = model
        self._undo = undo

    def linears(self) -> dict[str, nn.Linear]:
        """The plain linear layers, by name."""
        return {name: cast(nn.Linear, module) for name, module in self.root.named_modules() if is_plain_linear(module)}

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
            elif is_conv1d(module):
                swapper.replace(module, plain_linear(module.get_parameter("weight").T, module.get_parameter("bias")))
        yield swapper
        undo.pop_all()


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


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
        accumulators[name].add(x)

    with stage("Calibrating"), ExitStack() as cleanup:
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
            elif isinstance(batch, str) and hasattr(model, "get_input_embeddings"):
                raise NybbleError("calibration holds text, and this model takes token ids.", _GIVE_BATCHES)
            else:
                model(batch)
    if not accumulators:
        raise NybbleError("The calibration batches reached no linear layer.", "Give at least one, or None.")
    unseen = [name for name in linears if name not in accumulators]
    if unseen:
        log.warning("Calibration never reached %d layers, such as %s. They get none.", len(unseen), unseen[0])
    return accumulators
