"""Quantizes a model's multi-token-prediction head.

Its errors cost only draft tokens, and it is loaded only on request. So it is rounded without calibration, at one width,
and lies outside the budget of --bits and --fit.
"""

from dataclasses import replace

from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_quantize.allocation.allocator import Allocator, Schemes
from nybble_quantize.allocation.settings import WHOLE_BITS
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.estimates import estimate_energy
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.job import preflight
from nybble_quantize.job.layer_quantizer import StepResult
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.methods.solver import quantize_matrices

_LEAST_BITS = 4  # below this, rounding needs calibration


def head_schemes(head: Checkpoint, recipe: Recipe) -> Schemes:
    """The format of each matrix. For another tool's --target the head stays dense, as it is exported."""
    too_large = preflight.check_weights(head)
    if recipe.target != "nybble":
        return dict.fromkeys(head.matrices)
    least_bits = max(_LEAST_BITS, recipe.bits or 0)
    bits = min(width for width in WHOLE_BITS if width >= least_bits)
    return Allocator(head, replace(recipe, bits=bits, fit=None, overrides=())).uniform() | dict.fromkeys(too_large)


def quantize_draft_head(head: Checkpoint, schemes: Schemes, recipe: Recipe, ops: ExactBackend) -> StepResult:
    """The matrices of its layer, and its projection, which stays as it is."""
    steps = recipe.steps
    if steps.scales == "searched":
        steps = replace(steps, scales="balanced")
    result = StepResult()
    for module in head.layout.unquantized:
        result.matrices[module] = InMemoryWeight(head.matrices[module].read())
        result.errors[module] = 0.0
    for sublayer in head.spec.layers[0].sublayers:
        for site in sublayer.sites:
            inputs = InputStatistics(energy=estimate_energy(head, sublayer, site).to(ops.device))
            matrices = {module: head.matrices[module] for module in site.modules}
            quantized, errors, notes = quantize_matrices(matrices, schemes, inputs, steps.at(sublayer, site))
            result.matrices |= quantized
            result.errors |= {module: round(error, 5) for module, error in errors.items()}
            result.notes += notes
    return result
