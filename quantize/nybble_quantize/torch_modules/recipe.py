"""The settings for quantizing a torch model's layers, and their use on one weight matrix."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import DenseWeight
from nybble_model.compute import Activations
from nybble_model.declared_types import check_declared_type, plain_scalar
from nybble_model.errors import NybbleError, check_choice
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.allocation.schemes import SchemeOptions
from nybble_quantize.allocation.settings import GROUP_SIZES, WHOLE_BITS
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.job.recipe import METHODS, Method, Recipe
from nybble_quantize.methods.solver import check_finite, oversize_note, quantize_matrices

log = logging.getLogger(__name__)

_KEYWORDS = {"--override": "overrides", "--method": "method", "--group-size": "group_size"}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModuleRecipe:
    """How to quantize the layers of a torch model. `from_arguments` makes one from what a user gave."""

    bits: int
    group_size: int
    method: Method
    overrides: tuple[str, ...]

    @staticmethod
    def from_arguments(*, bits: Any, group_size: Any, method: Any, overrides: Any) -> "ModuleRecipe":
        """Raises NybbleError, naming the argument, for a wrong type or value."""
        if isinstance(overrides, str):
            overrides = [overrides]
        elif isinstance(overrides, Iterable) and not isinstance(overrides, dict | bytes):
            overrides = list(overrides)
        check_declared_type("overrides", overrides, list[str])
        recipe = ModuleRecipe(
            bits=_chosen("bits", bits, WHOLE_BITS),
            group_size=_chosen("group_size", group_size, GROUP_SIZES),
            method=_chosen("method", method, tuple(METHODS)),
            overrides=tuple(overrides),
        )
        with _naming_keywords():
            recipe._as_recipe()  # which checks the overrides, and the rules between settings
        return recipe

    @property
    def needs_calibration(self) -> bool:
        """Whether the method cannot work without calibration. `auto` and `trellis` work both ways."""
        return self.method not in ("auto", "trellis") and self.takes_calibration

    @property
    def takes_calibration(self) -> bool:
        """Whether the method has a use for calibration."""
        return METHODS[self.method].calibrates

    def formats(self, layers: list[str], only_if_named: Iterable[str] = ()) -> dict[str, WeightFormat]:
        """The format of each layer that is to be packed. Those `only_if_named` need an override for that."""
        options = SchemeOptions(self._as_recipe(), 0, [])
        formats: dict[str, WeightFormat | None] = dict.fromkeys(layers, options.plain(self.bits))
        formats |= dict.fromkeys(only_if_named)
        with _naming_keywords():
            formats |= options.overridden(layers)
        return {name: weight_format for name, weight_format in formats.items() if weight_format is not None}

    def quantize(
        self, weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics | None = None
    ) -> InMemoryWeight:
        """Pack a matrix [N, K] on its own device, into host memory. Without `inputs`, all channels count alike."""
        if inputs is None:
            inputs = InputStatistics(energy=torch.ones(weight.shape[1], device=weight.device, dtype=torch.float32))
        dense = InMemoryWeight(DenseWeight(weight.detach()))
        packed, _, _ = quantize_matrices({"": dense}, {"": weight_format}, inputs, self._as_recipe().steps)
        return packed[""]

    def _as_recipe(self) -> Recipe:
        return Recipe(method=self.method, group_size=self.group_size, overrides=self.overrides)


def fits_packing(layer: str, weight: Tensor) -> bool:
    """Whether a weight can be packed. One that is too large is logged, and one that is not finite is an error."""
    if weight.is_meta:
        raise NybbleError(f"{layer}.weight is on the meta device, and has no values.", "Load all of the model first.")
    check_finite(f"{layer}.weight", weight)
    note = oversize_note(layer, weight)
    if note is not None:
        log.warning(note)
    return note is None


def rounds_activations(activations: Any) -> bool:
    """Whether that value of the `activations` argument lets a CPU round a packed layer's inputs to 8 bits."""
    return bool(_chosen("activations", activations, get_args(Activations)) != "float")


def _chosen(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    value = plain_scalar(value)
    check_declared_type(name, value, type(choices[0]))
    check_choice(name, value, choices)
    return value


@contextmanager
def _naming_keywords() -> Iterator[None]:
    """The checks that `nybble quantize` shares name its flags."""
    try:
        yield
    except NybbleError as error:
        cause, remedy = error.cause, error.remedy
        for flag, keyword in _KEYWORDS.items():
            cause, remedy = cause.replace(flag, keyword), remedy.replace(flag, keyword)
        raise NybbleError(cause, remedy) from None
