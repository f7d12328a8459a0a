"""Predicts the KL divergence that each matrix would add, under any scheme.

A matrix's sensitivity is what it would add under one reference scheme. Other schemes scale that by their
error on typical weights, and the matrices' shares add up (the linearity theorem of the HIGGS paper).
"""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.layout import Layout
from nybble_model.formats.lazy import read_rows
from nybble_model.nn.weights import ModelWeights
from nybble_model.progress import tracked
from nybble_quantize.allocation.schemes import steps_by_module
from nybble_quantize.calibration.estimates import estimate_energy, estimate_table_energy
from nybble_quantize.calibration.gradients import Curvature
from nybble_quantize.calibration.rotation import transform_weights
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.rounding import round_weights
from nybble_quantize.methods.solver import choose_transform, sample_rows
from nybble_quantize.methods.steps import Steps
from nybble_quantize.methods.trellis import typical_error as trellis_error

_SURVEY_TOKENS = 2048  # of the calibration text, for the backward pass
_TRIED_ROWS = 64
# The tables' counterparts of `Projection.sensitivity_prior`, which stands for all the layers together.
_HEAD_PRIOR = 15
_EMBEDDING_PRIOR = 1.5


def survey_windows(windows: list[list[int]]) -> list[list[int]]:
    """Evenly spaced calibration windows, enough to measure sensitivities on."""
    count = max(1, _SURVEY_TOKENS // len(windows[0]))
    stride = max(1, len(windows) // count)
    return windows[::stride][:count]


def measured_sensitivities(
    weights: ModelWeights, curvatures: Iterable[dict[str, Curvature]], reference: WeightFormat, steps: Steps
) -> tuple[dict[str, float], InputStatistics]:
    """Each matrix's sensitivity in nats, and the statistics by which the embedding should be rounded."""
    sensitivities = {}
    steps_of = steps_by_module(weights.layout, steps)
    generator = torch.Generator().manual_seed(0)
    for by_module in curvatures:
        table_inputs = next(iter(by_module.values())).inputs
        # Feedback is left out. It gains much the same everywhere, but would look far better on the text that it fits.
        inputs = InputStatistics(energy=table_inputs.energy)
        device = inputs.energy.device
        samples = [sample_rows(weights.matrices[module], device) for module in by_module]
        transform = choose_transform(samples, reference, inputs, steps_of[next(iter(by_module))])
        for module, curvature in by_module.items():
            rows = torch.multinomial(curvature.rows + 1e-12, _TRIED_ROWS, replacement=True, generator=generator)
            tried = read_rows(weights.matrices[module], rows).dequantize()
            weight = transform_weights(tried.to(device), transform)
            transformed = InputStatistics(energy=curvature.inputs.energy).transformed(transform)
            loss = _rounding_loss(weight, reference, transformed, steps).mean()
            sensitivities[module] = curvature.gain * float(loss)
    return sensitivities, table_inputs  # the embedding comes last


def estimated_sensitivities(weights: ModelWeights, reference: WeightFormat, steps: Steps) -> dict[str, float]:
    """Each matrix's sensitivity without text, in no unit: its relative error under the reference, times a prior."""
    layout = weights.layout
    priors = prior_sensitivities(layout)
    steps_of = steps_by_module(layout, steps)
    sensitivities: dict[str, float] = {}

    def add_site(modules: list[str], energy: Tensor) -> None:
        inputs = InputStatistics(energy=energy)
        samples = [sample_rows(weights.matrices[module], energy.device) for module in modules]
        transform = choose_transform(samples, reference, inputs, steps_of[modules[0]])
        inputs = inputs.transformed(transform)
        for module, sample in zip(modules, samples, strict=True):
            stride = max(1, len(sample) // _TRIED_ROWS)
            weight = transform_weights(sample[::stride], transform)
            loss = _rounding_loss(weight, reference, inputs, steps).sum()
            total = inputs.output_energy(weight).sum().clamp_min(1e-30)
            sensitivities[module] = priors[module] * float(loss / total)

    for module in dict.fromkeys([*layout.token_tables, layout.head]):
        add_site([module], estimate_table_energy(weights, module))
    for layer in tracked("Estimating sensitivities", layout.spec.layers):
        for sublayer in layer.sublayers:
            for site in sublayer.sites:
                if not site.stays_dense:
                    add_site(list(site.modules), estimate_energy(weights, sublayer, site))
    return sensitivities


def prior_sensitivities(layout: Layout) -> dict[str, float]:
    """What a given relative error in each matrix costs, going by its role alone, in no unit."""
    priors = dict.fromkeys(layout.token_tables, _EMBEDDING_PRIOR)
    priors[layout.head] = priors.get(layout.head, 0) + _HEAD_PRIOR
    for site in layout.spec.sites():
        for module, projections in site.modules.items():
            priors[module] = sum(projection.sensitivity_prior for projection in projections) / layout.spec.num_layers
    return priors


@cache
def typical_error(scheme: WeightFormat, steps: Steps) -> float:
    """A scheme's mean squared error on Gaussian weights if they are rotated, and otherwise on heavier tails."""
    if scheme.type == "trellis":
        return trellis_error(scheme.bits, steps.num_paths)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 1024, generator=generator)
    if not steps.rotate:
        weight *= (0.3 * torch.randn(weight.shape, generator=generator)).exp()
    rounded = round_weights(weight, scheme, InputStatistics(energy=torch.ones(weight.shape[1])), steps)
    return float((rounded.dequantize() - weight).square().mean())


def _rounding_loss(weight: Tensor, scheme: WeightFormat, inputs: InputStatistics, steps: Steps) -> Tensor:
    """[N]: the mean squared error that rounding causes in each row's output."""
    error = round_weights(weight, scheme, inputs, steps).dequantize() - weight
    return inputs.output_energy(error)
