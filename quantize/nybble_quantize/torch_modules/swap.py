"""Finds a model's linear layers and puts packed ones in their place."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast, get_args

import torch
from torch import Tensor, nn

from nybble_kernels.weights import DenseWeight
from nybble_model.compute import Activations
from nybble_model.errors import NybbleError, check_choice
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.allocation.schemes import SchemeOptions
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.job.recipe import WHOLE_BITS, Recipe
from nybble_quantize.methods.solver import check_range, quantize_matrices
from nybble_quantize.torch_modules.attention import UnfusedAttention, plain_linear
from nybble_quantize.torch_modules.linear import PackedLinear

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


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
    recipe = Recipe(group_size=group_size, overrides=(overrides,) if isinstance(overrides, str) else tuple(overrides))
    with swapping(model) as swap:
        linears = swap.linears()
        if not linears:
            raise NybbleError("The model has no dense linear layers.", "Give a model that has not been quantized.")
        menu = SchemeOptions(recipe, 0, [])
        schemes = dict.fromkeys(linears, menu.plain(bits)) | menu.overridden(list(linears))
        linears = {name: layer for name, layer in linears.items() if schemes[name]}
        for name, layer in linears.items():
            check_range(f"{name}.weight", layer.weight)
        sums = {} if calibration is None else _observe(swap.root, linears, calibration)
        for name, layer in linears.items():
            guess = InputStatistics(energy=torch.ones(layer.in_features, device=layer.weight.device))
            inputs = sums.pop(name).finish() if name in sums else guess
            dense = {name: InMemoryWeight(DenseWeight(layer.weight))}
            held = quantize_matrices(dense, schemes, inputs, recipe.steps)[0][name]
            swap.replace(layer, PackedLinear(held, layer.bias, layer.weight, int8=activations != "float"))
    return cast(M, swap.root)


class ModuleSwapper:
    """Replaces modules wherever they occur in a model, and can put them back."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.root, self._undo = model, undo

    def linears(self) -> dict[str, nn.Linear]:
        """A subclass with a forward of its own does more than multiply, and is left alone."""
        named = self.root.named_modules()
        return {n: m for n, m in named if isinstance(m, nn.Linear) and type(m).forward is nn.Linear.forward}

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        new.train(old.training)
        for name in [name for name, module in self.root.named_modules(remove_duplicate=False) if module is old]:
            path, _, child = name.rpartition(".")
            self.set(self.root.get_submodule(path) if name else self, child or "root", new)

    def set(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def swapping(model: nn.Module) -> Iterator[ModuleSwapper]:
    """First turns the layers that hide a linear one into equals that show it. An error undoes everything."""
    with ExitStack() as undo:
        swap = ModuleSwapper(model, undo)
        for module in list(model.modules()):
            if isinstance(module, nn.MultiheadAttention):
                if type(module).forward is not nn.MultiheadAttention.forward:
                    log.warning("%s has its own forward, so its input projections stay dense.", type(module).__name__)
                    continue
                swap.replace(module, UnfusedAttention(module))
            elif isinstance(module, nn.TransformerEncoder):
                swap.set(module, "use_nested_tensor", False)
            elif f"{type(module).__module__}.{type(module).__name__}" == "transformers.pytorch_utils.Conv1D":
                swap.replace(module, plain_linear(module.get_parameter("weight").T, module.get_parameter("bias")))
        yield swap
        undo.pop_all()


def _observe(
    model: nn.Module, linears: Mapping[str, nn.Linear], batches: Iterable[Any]
) -> dict[str, StatisticsAccumulator]:
    sums: dict[str, StatisticsAccumulator] = {}
    names = {id(layer): name for name, layer in linears.items()}

    def record(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x, name = arguments[0].reshape(-1, arguments[0].shape[-1]).float(), names[id(layer)]
        if len(x):
            sums[name] = sums.get(name) or StatisticsAccumulator(x.shape[1], x.device)
            sums[name].add(x)

    with ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in linears.values():
            cleanup.enter_context(layer.register_forward_pre_hook(record))
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    if not sums:
        raise NybbleError("The calibration batches reached no linear layer.", "Give at least one, or None.")
    if unseen := [name for name in linears if name not in sums]:
        log.warning("Calibration never reached %d layers, such as %s. They get none.", len(unseen), unseen[0])
    return sums
