"""Predicts the KL divergence that each matrix would add, under any scheme.

A matrix's sensitivity is what it would add under one reference scheme. Other schemes scale that by their
error on typical weights, and the matrices' shares add up (the linearity theorem of the HIGGS paper).
"""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.layout import ROLES, Role
from nybble_model.checkpoint import Checkpoint
from nybble_quantize.calibration.estimates import guess_energy, guess_table_energy
from nybble_quantize.calibration.gradients import Curvature
from nybble_quantize.calibration.rotation import transform_weights
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.rounding import round_weights
from nybble_quantize.methods.solver import choose_transform, sample_rows
from nybble_quantize.methods.steps import Steps

_TRIED_ROWS = 64
# Without text: the relative cost of the same relative error, in all the blocks' matrices of a role together
# and in each table. These are round figures from the measured sensitivities of small models.
_PRIORS: dict[Role, tuple[float, ...]] = {"qkv": (1, 1.5, 2.5), "out": (2,), "up": (6, 10), "down": (14,)}
_HEAD_PRIOR, _EMBEDDING_PRIOR = 15, 1.5


def measured_sensitivities(
    checkpoint: Checkpoint, curvatures: Iterable[dict[str, Curvature]], reference: WeightFormat, steps: Steps
) -> tuple[dict[str, float], InputStatistics]:
    """In nats. Also returns the statistics by which the embedding should be rounded."""
    sensitivities, generator = {}, torch.Generator().manual_seed(0)
    for shared in curvatures:
        inputs = next(iter(shared.values())).inputs
        samples = [sample_rows(checkpoint.matrices[module], inputs.energy.device) for module in shared]
        transform = choose_transform(samples, reference, inputs, steps)
        for module, curvature in shared.items():
            matrix = checkpoint.matrices[module]
            drawn = torch.multinomial(curvature.rows + 1e-12, _TRIED_ROWS, replacement=True, generator=generator)
            picks = ((rows, drawn[(drawn >= rows.start) & (drawn < rows.stop)]) for rows in row_chunks(matrix.shape))
            weight = torch.cat([matrix.read(rows).rows(inside - rows.start).dequantize() for rows, inside in picks])
            weight = transform_weights(weight.to(inputs.energy.device), transform)
            seen = curvature.inputs.transformed(transform)
            loss = seen.output_energy(round_weights(weight, reference, seen, steps).dequantize() - weight).mean()
            if seen.hessian is not None and transform and transform.scale is not None:  # it was scaled to a mean of 1
                loss *= (curvature.inputs.energy * transform.scale.square()).mean()
            sensitivities[module] = curvature.gain * float(loss)
    return sensitivities, inputs


def guessed_sensitivities(checkpoint: Checkpoint, reference: WeightFormat, steps: Steps) -> dict[str, float]:
    """In no unit: each matrix's relative error under the reference, times a prior for its role."""
    layout, num_layers = checkpoint.layout, checkpoint.spec.num_layers

    def errors(priors: dict[str, float], energy: Tensor) -> dict[str, float]:
        inputs, samples = (
            InputStatistics(energy=energy),
            [sample_rows(checkpoint.matrices[m], energy.device) for m in priors],
        )
        transform = choose_transform(samples, reference, inputs, steps)
        inputs, found = inputs.transformed(transform), {}
        for (module, prior), sample in zip(priors.items(), samples, strict=True):
            weight = transform_weights(sample[:: max(1, len(sample) // _TRIED_ROWS)], transform)
            loss = inputs.output_energy(round_weights(weight, reference, inputs, steps).dequantize() - weight)
            found[module] = prior * float(loss.sum() / inputs.output_energy(weight).sum().clamp_min(1e-30))
        return found

    tables = {layout.names.embedding: _EMBEDDING_PRIOR}
    tables[layout.head] = tables.get(layout.head, 0) + _HEAD_PRIOR
    sensitivities: dict[str, float] = {}
    for module, prior in tables.items():
        sensitivities |= errors({module: prior}, guess_table_energy(checkpoint, module))
    for layer in range(num_layers):
        for role in ROLES:
            modules = layout.linears(layer, role)
            priors = _PRIORS[role] if len(modules) == len(_PRIORS[role]) else (sum(_PRIORS[role]),)
            shares = {module: prior / num_layers for module, prior in zip(modules, priors, strict=True)}
            sensitivities |= errors(shares, guess_energy(checkpoint, layer, role))
    return sensitivities


@cache
def typical_error(scheme: WeightFormat, steps: Steps) -> float:
    """Squared, on Gaussian weights if they are rotated, and otherwise on ones with the usual heavier tails."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 1024, generator=generator)
    if not steps.rotate:
        weight *= (0.3 * torch.randn(weight.shape, generator=generator)).exp()
    rounded = round_weights(weight, scheme, InputStatistics(energy=torch.ones(weight.shape[1])), steps)
    return float((rounded.dequantize() - weight).square().mean())
