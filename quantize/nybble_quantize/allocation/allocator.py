"""Decides how each matrix is stored: from --bits or --fit, the overrides and the sensitivities."""

import math
from collections.abc import Mapping

import torch

from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.sites import Site
from nybble_model.architecture.splits import Split
from nybble_model.errors import NybbleError
from nybble_model.planning.sizes import PaperModel, SizedMatrix, SizedModel, matrix_size
from nybble_quantize.allocation.fit import check_fits, serving_flags
from nybble_quantize.allocation.knapsack import Option, allocate
from nybble_quantize.allocation.schemes import SchemeOptions, matrix_kinds
from nybble_quantize.allocation.sensitivity import typical_error
from nybble_quantize.allocation.settings import SizeSettings
from nybble_quantize.calibration.rotation import block_size
from nybble_quantize.methods.steps import Steps

Schemes = dict[str, WeightFormat | None]  # by module; None leaves a matrix as it is

_BISECTIONS = 12


class Allocator:
    """Chooses each matrix's scheme. Making one refuses settings that cannot work, before anything slow is done."""

    def __init__(self, model: SizedModel, settings: SizeSettings) -> None:
        self._model = model
        self._settings = settings
        self._kinds = matrix_kinds(model.layout)
        spec = model.layout.spec
        if any(site.is_routed for site in spec.sites()):
            raise NybbleError("The model is a mixture of experts, which cannot be quantized.", "Serve it as it is.")
        self._options = SchemeOptions(settings, spec.hidden_size, [site.num_inputs for site in spec.sites()])
        self.reference = self._options.plain(4)  # the scheme at which sensitivities are measured

        self._steps_of: dict[str, Steps] = {}  # by module, for those in the layers
        for layer in spec.layers:
            for sublayer in layer.sublayers:
                for site in sublayer.sites:
                    self._steps_of |= dict.fromkeys(site.modules, settings.steps.at(sublayer, site))

        self._fixed: Schemes = {}
        if settings.target != "nybble":  # those formats keep the tables in 16 bits
            self._fixed = {name: None for name, kind in self._kinds.items() if kind != "layer"}
        self._fixed |= self._options.overridden(list(self._kinds))
        self._check_target()
        if settings.fit:
            smallest = self._within_budget(dict.fromkeys(self._kinds, 1.0), budget_bytes=0)
            check_fits(self.paper(smallest), settings.fit)

    def uniform(self) -> Schemes:
        """One width for all the layers."""
        assert self._settings.bits
        bits = int(self._settings.bits)
        return {
            name: self._fixed[name] if name in self._fixed else self._options.uniform(kind, bits)
            for name, kind in self._kinds.items()
        }

    def allocated(self, sensitivities: Mapping[str, float]) -> Schemes:
        """The schemes that lose least, at the size of --bits or at the largest that satisfies --fit."""
        if self._settings.bits:
            return self._within_budget(sensitivities, self._budget_bytes(self._settings.bits))
        assert self._settings.fit
        fitting_bytes = 0.0
        excessive_bytes = 4 * self._budget_bytes(8)
        for _ in range(_BISECTIONS):
            middle = (fitting_bytes + excessive_bytes) / 2
            candidate = self.paper(self._within_budget(sensitivities, middle))
            if serving_flags(candidate, self._settings.fit):
                fitting_bytes = middle
            else:
                excessive_bytes = middle
        return self._within_budget(sensitivities, fitting_bytes)

    def paper(self, schemes: Schemes) -> PaperModel:
        """The sizes that the model would have under those schemes."""
        sizes = {name: self._size(name, scheme) for name, scheme in schemes.items() if scheme is not None}
        return PaperModel(self._model.layout, {**self._model.matrices, **sizes})

    def _check_target(self) -> None:
        target = self._settings.target
        if target in ("awq", "compressed-tensors") and self._model.layout.names.transposed:
            raise NybbleError(f"The loaders of {target} cannot load GPT-2's layers.", "Use --target gptq.")
        if target == "awq" and self._settings.bits != 4:
            remedy = "Leave out --bits and --fit, or use another --target."
            raise NybbleError("The awq format has only 4-bit weights.", remedy)
        if target not in ("awq", "gptq"):
            return
        for name, kind in self._kinds.items():
            shape = self._model.matrices[name].shape
            stays_dense = name in self._fixed and self._fixed[name] is None
            if kind == "layer" and not stays_dense and (shape[0] % 32 or shape[1] % 32):
                cause = f"The {target} format needs sizes that are multiples of 32, and {name} is {list(shape)}."
                raise NybbleError(cause, "Use another --target.")

    def _budget_bytes(self, bits: float) -> float:
        """What the matrices that are not fixed may take together, at --bits of `bits`."""
        nbytes = 0.0
        for name, kind in self._kinds.items():
            if name not in self._fixed:
                nbytes += math.prod(self._model.matrices[name].shape) * self._options.budget_bits(kind, bits) / 8
        return nbytes

    def _within_budget(self, sensitivities: Mapping[str, float], budget_bytes: float) -> Schemes:
        schemes = self._options.options()
        teams = self._teams()
        choices = [[self._option(team, scheme, sensitivities) for scheme in schemes] for team in teams]
        chosen = dict(self._fixed)
        for team, index in zip(teams, allocate(choices, budget_bytes), strict=True):
            chosen |= dict.fromkeys(team, schemes[index])
        return {name: chosen[name] for name in self._kinds}

    def _option(self, team: list[str], scheme: WeightFormat, sensitivities: Mapping[str, float]) -> Option:
        """The bytes of those matrices under a scheme, and the loss that they would add."""
        steps = self._settings.steps
        nbytes = sum(self._size(name, scheme).nbytes for name in team)
        sensitivity = sum(max(sensitivities[name], 1e-30) for name in team)
        relative_error = typical_error(scheme, steps) / typical_error(self.reference, steps)
        return nbytes, sensitivity * relative_error

    def _teams(self) -> list[list[str]]:
        """The matrices that are not fixed, in teams that get one scheme so that they run as one matmul."""
        teams = [[name] for name, kind in self._kinds.items() if kind != "layer"]
        for site in self._model.layout.spec.sites():
            teams += self._teams_of(site)
        free_teams = ([name for name in team if name not in self._fixed] for team in teams)
        return [team for team in free_teams if team]

    def _teams_of(self, site: Site) -> list[list[str]]:
        if self._settings.target != "nybble":  # other tools fuse a whole site
            return [list(site.modules)]
        # Outputs that split differently play different parts: queries need far fewer bits than keys and values.
        by_split: dict[Split | None, list[str]] = {}
        for module, projections in site.modules.items():
            by_split.setdefault(projections[0].split, []).append(module)
        return list(by_split.values())

    def _size(self, name: str, scheme: WeightFormat) -> SizedMatrix:
        shape = self._model.matrices[name].shape
        steps = self._steps_of.get(name, self._settings.steps)
        if not steps.transforms:
            return matrix_size(shape, scheme)
        hadamard = block_size(shape[1], steps.hadamard_size) if steps.rotate else 1
        return matrix_size(shape, scheme, InputTransform(scale=torch.empty(shape[1]), hadamard=hadamard))
