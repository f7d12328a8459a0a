"""Decides how each matrix is stored: from --bits or --fit, the overrides and the sensitivities."""

import math
from collections.abc import Mapping

import torch

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.layout import ROLES
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.planning.sizes import PaperModel, SizedMatrix, matrix_size
from nybble_quantize.allocation.fit import check_fits, serving_flags
from nybble_quantize.allocation.knapsack import allocate
from nybble_quantize.allocation.schemes import SchemeOptions, parts_of
from nybble_quantize.allocation.sensitivity import typical_error
from nybble_quantize.calibration.rotation import block_size
from nybble_quantize.job.recipe import Recipe

Schemes = dict[str, WeightFormat | None]  # by module; None leaves a matrix as it is

_BISECTIONS = 12


class Allocator:
    """Making one refuses settings that cannot work, before anything slow is done."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self._checkpoint, self._recipe, self._parts = checkpoint, recipe, parts_of(checkpoint.layout)
        shapes = {name: checkpoint.matrices[name].shape for name, part in self._parts.items() if part == "block"}
        self._menu = SchemeOptions(recipe, checkpoint.spec.hidden_size, [shape[1] for shape in shapes.values()])
        self.reference = self._menu.plain(4)
        self._fixed: Schemes = {}
        if recipe.target != "nybble":  # those formats keep the tables in 16 bits
            self._fixed = {name: None for name in self._parts if name not in shapes}
        self._fixed |= self._menu.overridden(list(self._parts))
        if recipe.target == "compressed-tensors" and checkpoint.layout.names.transposed:
            raise NybbleError("compressed-tensors cannot load GPT-2's layers.", "Use --target gptq.")
        for name, shape in shapes.items():
            if recipe.target == "gptq" and self._fixed.get(name, True) and (shape[0] % 32 or shape[1] % 32):
                cause = f"The gptq format needs sizes that are multiples of 32, and {name} is {list(shape)}."
                raise NybbleError(cause, "Use another --target.")
        if recipe.fit:
            check_fits(self.paper(self._allocated(dict.fromkeys(self._parts, 1.0), 0)), recipe.fit)

    def uniform(self) -> Schemes:
        assert self._recipe.bits
        bits = int(self._recipe.bits)
        return {
            name: self._fixed[name] if name in self._fixed else self._menu.uniform(part, bits)
            for name, part in self._parts.items()
        }

    def allocated(self, sensitivities: Mapping[str, float]) -> Schemes:
        def budget(bits: float) -> float:
            free = {name: part for name, part in self._parts.items() if name not in self._fixed}
            weights = {name: math.prod(self._checkpoint.matrices[name].shape) for name in free}
            return sum(weights[name] * self._menu.budget_bits(part, bits) / 8 for name, part in free.items())

        if self._recipe.bits:
            return self._allocated(sensitivities, budget(self._recipe.bits))
        assert self._recipe.fit
        fitting, too_large = 0.0, 4 * budget(8)
        for _ in range(_BISECTIONS):
            middle = (fitting + too_large) / 2
            fits = serving_flags(self.paper(self._allocated(sensitivities, middle)), self._recipe.fit)
            fitting, too_large = (middle, too_large) if fits else (fitting, middle)
        return self._allocated(sensitivities, fitting)

    def paper(self, schemes: Schemes) -> PaperModel:
        sizes = {name: self._size(name, scheme) for name, scheme in schemes.items() if scheme}
        return PaperModel(self._checkpoint.layout, {**self._checkpoint.matrices, **sizes})

    def _allocated(self, sensitivities: Mapping[str, float], budget_bytes: float) -> Schemes:
        options, teams = self._menu.options(), self._teams()
        choices = [
            [
                (
                    sum(self._size(name, scheme).nbytes for name in team),
                    sum(max(sensitivities[name], 1e-30) for name in team) * self._harm(scheme),
                )
                for scheme in options
            ]
            for team in teams
        ]
        picks = zip(teams, allocate(choices, budget_bytes), strict=True)
        chosen: Schemes = {name: options[index] for team, index in picks for name in team}
        return {name: (chosen | self._fixed)[name] for name in self._parts}

    def _teams(self) -> list[list[str]]:
        """Matrices that get one scheme, so that they run as one matmul. Queries need far fewer bits than values."""
        layout = self._checkpoint.layout
        teams = [[name] for name, part in self._parts.items() if part != "block"]
        for layer in range(layout.spec.num_layers):
            for role in ROLES:
                names = layout.linears(layer, role)
                teams += [names[:1], names[1:]] if role == "qkv" and self._recipe.target == "nybble" else [names]
        return [free for team in teams if (free := [name for name in team if name not in self._fixed])]

    def _harm(self, scheme: WeightFormat) -> float:
        return typical_error(scheme, self._recipe.steps) / typical_error(self.reference, self._recipe.steps)

    def _size(self, name: str, scheme: WeightFormat) -> SizedMatrix:
        shape, steps = self._checkpoint.matrices[name].shape, self._recipe.steps
        transform = InputTransform(scale=torch.empty(shape[1]), hadamard=block_size(shape[1]) if steps.rotate else 1)
        return matrix_size(shape, scheme, transform if steps.transforms else None)
