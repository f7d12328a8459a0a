"""Decides how each matrix is stored: from --bits or --fit, the overrides and the sensitivities."""

import math
from collections.abc import Mapping

import torch

from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.sites import Site
from nybble_model.architecture.splits import Split
from nybble_model.errors import NybbleError
from nybble_model.planning.sizes import PaperModel, SizedMatrix, SizedModel, matrix_size
from nybble_quantize.allocation.block_schemes import BlockOptions
from nybble_quantize.allocation.fit import check_fits, serving_flags
from nybble_quantize.allocation.knapsack import Option, allocate, allocate_in_time, total_of
from nybble_quantize.allocation.schemes import SchemeOptions, matrix_kinds, steps_by_module
from nybble_quantize.allocation.sensitivity import typical_error
from nybble_quantize.allocation.settings import WHOLE_BITS, SizeSettings
from nybble_quantize.allocation.speed import LEAST_SPEED, time_per_weight, weights_read
from nybble_quantize.calibration.rotation import block_size

Schemes = dict[str, WeightFormat | None]  # by module; None leaves a matrix as it is

_BISECTIONS = 12


class Allocator:
    """Chooses each matrix's scheme. Making one refuses settings that cannot work, before anything slow is done."""

    def __init__(self, model: SizedModel, settings: SizeSettings) -> None:
        self._model = model
        self._settings = settings
        self._kinds = matrix_kinds(model.layout)
        spec = model.layout.spec
        self._options = SchemeOptions(settings, spec.hidden_size, [site.num_inputs for site in spec.sites()])
        if settings.target == "gguf":
            self._options = BlockOptions(settings, model.layout)
        self.reference = self._options.reference
        self._steps_of = steps_by_module(model.layout, settings.steps)

        self._fixed: Schemes = {}
        if settings.target not in ("nybble", "gguf"):  # those formats keep the tables in 16 bits
            self._fixed = {name: None for name, kind in self._kinds.items() if kind != "layer"}
        always_dense = {module for site in spec.sites() if site.stays_dense for module in site.modules}
        self._fixed |= dict.fromkeys(always_dense)
        self._fixed |= self._options.overridden([name for name in self._kinds if name not in always_dense])
        self._check_target()
        has_large_minimum = settings.target == "gguf" and settings.allocation != "uniform"
        if settings.bits and (settings.bits < min(WHOLE_BITS) or has_large_minimum):
            self._check_reachable(settings.bits)
        if settings.fit:
            smallest = self._within_budget(dict.fromkeys(self._kinds, 1.0), budget_bytes=0)
            check_fits(self.paper(smallest), settings.fit)

    def uniform(self) -> Schemes:
        """One width for all the layers."""
        assert self._settings.bits
        bits = int(self._settings.bits)
        return {
            name: self._fixed[name] if name in self._fixed else self._options.uniform(name, kind, bits)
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
        if isinstance(self._options, BlockOptions):
            for name in self._kinds:
                if name not in self._fixed:
                    self._options.check_rows(name)
        if target not in ("awq", "gptq"):
            return
        for name, kind in self._kinds.items():
            shape = self._model.matrices[name].shape
            stays_dense = name in self._fixed and self._fixed[name] is None
            if kind == "layer" and not stays_dense and (shape[0] % 32 or shape[1] % 32):
                cause = f"The {target} format needs sizes that are multiples of 32, and {name} is {list(shape)}."
                raise NybbleError(cause, "Use another --target.")

    def _check_reachable(self, bits: float) -> None:
        """No code has under 2 bits, and many of GGUF's none under 4.

        A lower --bits is met by fewer scales and smaller tables, as far as those go.
        """
        smallest = self._within_budget(dict.fromkeys(self._kinds, 1.0), budget_bytes=0)
        nbytes = sum(
            self._stored_bytes(name, each) for name, each in smallest.items() if each and name not in self._fixed
        )
        enough = (tenths / 10 for tenths in range(15, 81) if self._budget_bytes(tenths / 10) >= nbytes)
        least_bits = next(enough, max(WHOLE_BITS))
        if self._budget_bytes(bits) < nbytes:
            raise NybbleError(
                f"No checkpoint of this model is as small as --bits {bits:g}.", f"Use {least_bits:g} or more."
            )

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
        taken = [[scheme for scheme in schemes if self._options.takes(team[0], scheme)] for team in teams]
        choices = [
            [self._option(team, scheme, sensitivities) for scheme in own]
            for team, own in zip(teams, taken, strict=True)
        ]
        if self._settings.steps.trellis == "if_fast":
            indices = self._fast_enough(teams, taken, choices, budget_bytes)
        else:
            indices = allocate(choices, budget_bytes)
        chosen = dict(self._fixed)
        for team, own, index in zip(teams, taken, indices, strict=True):
            chosen |= dict.fromkeys(team, own[index])
        return {name: chosen[name] for name in self._kinds}

    def _fast_enough(
        self,
        teams: list[list[str]],
        schemes: list[list[WeightFormat]],
        choices: list[list[Option]],
        budget_bytes: float,
    ) -> list[int]:
        """Each team's choice, such that trellis codes slow decoding no more than the recipe allows."""
        counts = weights_read(self._model.layout)
        times = []
        for team, own in zip(teams, schemes, strict=True):
            num_read = sum(counts.get(name, 0) for name in team)
            times.append([num_read * time_per_weight(scheme) for scheme in own])
        affine = _allocate_without_trellis(schemes, choices, budget_bytes)
        time_limit = total_of(times, affine) / LEAST_SPEED
        return allocate_in_time(choices, times, budget_bytes, time_limit, known=affine)

    def _option(self, team: list[str], scheme: WeightFormat, sensitivities: Mapping[str, float]) -> Option:
        """The bytes of those matrices under a scheme, and the loss that they would add."""
        steps = self._settings.steps
        nbytes = sum(self._stored_bytes(name, scheme) for name in team)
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
        if self._settings.target == "gguf":  # each tensor has a type of its own
            return [[module] for module in site.modules]
        if self._settings.target != "nybble":  # other tools fuse a whole site
            return [list(site.modules)]
        # Outputs that split differently play different parts: queries need far fewer bits than keys and values.
        by_split: dict[Split | None, list[str]] = {}
        for module, projections in site.modules.items():
            by_split.setdefault(projections[0].split, []).append(module)
        return list(by_split.values())

    def _stored_bytes(self, name: str, scheme: WeightFormat) -> int:
        return self._options.stored_bytes(scheme, self._size(name, scheme))

    def _size(self, name: str, scheme: WeightFormat) -> SizedMatrix:
        shape = self._model.matrices[name].shape
        steps = self._steps_of[name]
        if not steps.transforms:
            return matrix_size(shape, scheme)
        hadamard = block_size(shape[1], steps.hadamard_size) if steps.rotate else 1
        return matrix_size(shape, scheme, InputTransform(scale=torch.empty(shape[1]), hadamard=hadamard))


def _allocate_without_trellis(
    schemes: list[list[WeightFormat]], choices: list[list[Option]], budget_bytes: float
) -> list[int]:
    """Each team's choice among its schemes, if none may be a trellis code."""
    allowed = [[index for index, scheme in enumerate(own) if scheme.type != "trellis"] for own in schemes]
    fewer_choices = [[options[index] for index in own] for options, own in zip(choices, allowed, strict=True)]
    chosen = allocate(fewer_choices, budget_bytes)
    return [own[index] for own, index in zip(allowed, chosen, strict=True)]
