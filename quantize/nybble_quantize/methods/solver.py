"""Applies a recipe's steps to stored matrices in chunks of rows, so that even a head needs little memory."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nybble_kernels.packing import CHUNK_WEIGHTS, row_chunks
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import WeightFormat, stack_rows
from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.lazy import LazyWeight
from nybble_quantize.calibration.rotation import (
    balanced_scales,
    block_size,
    even_scales,
    random_signs,
    transform_weights,
)
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.awq import searched_scales
from nybble_quantize.methods.rounding import round_weights, uses_hessian
from nybble_quantize.methods.steps import Steps

CPU = torch.device("cpu")
_SOLVED_ROWS = 4096  # GPTQ's steps are each over a column, and short ones leave even a CPU idle
_SAMPLED_ROWS = 256  # enough for a layer's error to two digits, and for the sizes of its columns


def check_range(name: str, values: Tensor) -> None:
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise NybbleError(f"The source tensor {name} holds NaN or infinity.", "Download or train the model again.")
    if max(-low, high) > 2000:  # scaling and rotating can make a weight thirty times larger
        raise NybbleError(f"The source tensor {name} has values too large for fp16 scales.", "Serve it unquantized.")


def sample_rows(matrix: LazyWeight, device: torch.device) -> Tensor:
    return matrix.read(slice(0, None, max(1, matrix.shape[0] // _SAMPLED_ROWS))).to(device).dequantize()


def choose_transform(
    samples: list[Tensor], weight_format: WeightFormat, inputs: InputStatistics, steps: Steps
) -> InputTransform | None:
    """One transform for the matrices that share an input, given some rows of each. All count alike."""
    if not steps.transforms:
        return None
    rows = torch.cat([sample / sample.norm().clamp_min(1e-30) for sample in samples])
    scales = torch.ones_like(inputs.energy)
    if steps.scales == "balanced":
        columns = rows.square().sum(0)
        scales = even_scales(columns) if uses_hessian(inputs, steps) else balanced_scales(inputs.energy, columns)
    elif steps.scales == "searched":
        scales = searched_scales(rows[:: len(samples)] * math.sqrt(rows.numel()), weight_format, inputs)
    if not steps.rotate:
        return InputTransform(scale=scales)
    return InputTransform(scale=scales * random_signs(len(scales), scales.device), hadamard=block_size(len(scales)))


def quantize_matrices(
    matrices: Mapping[str, LazyWeight],
    formats: Mapping[str, WeightFormat | None],
    inputs: InputStatistics,
    steps: Steps,
) -> tuple[dict[str, InMemoryWeight], dict[str, float], list[str]]:
    """For matrices that share an input: the results, their relative RMS errors, and where the recipe had to be bent."""
    device = inputs.energy.device
    chosen = {name: weight_format for name in matrices if (weight_format := formats[name])}
    results = {name: InMemoryWeight(matrix.read()) for name, matrix in matrices.items() if name not in chosen}
    errors = dict.fromkeys(matrices, 0.0)
    if not chosen:
        return results, errors, []
    samples = [sample_rows(matrices[name], device) for name in chosen]
    transform = choose_transform(samples, next(iter(chosen.values())), inputs, steps)
    inputs = inputs.transformed(transform)
    solves = uses_hessian(inputs, steps)

    for name, weight_format in chosen.items():
        shape, packed, loss, total = matrices[name].shape, [], 0.0, 0.0
        for rows in row_chunks(shape, max(CHUNK_WEIGHTS, solves * _SOLVED_ROWS * shape[1])):
            weight = transform_weights(matrices[name].read(rows).to(device).dequantize(), transform)
            weight = inputs.carried(weight, rows)
            rounded = round_weights(weight, weight_format, inputs, steps)
            packed.append(rounded.to(CPU))
            measured = slice(0, None, max(1, shape[0] // _SAMPLED_ROWS))
            loss += float(inputs.output_energy(rounded.rows(measured).dequantize() - weight[measured]).sum())
            total += float(inputs.output_energy(weight[measured]).sum())
        results[name] = InMemoryWeight(stack_rows(packed), transform and transform.to(CPU))
        errors[name] = math.sqrt(loss / (total or 1))
    bent = solves and inputs.factor.damping > inputs.damping
    notes = [f"The Hessian of {next(iter(chosen))} needed a damping of {inputs.factor.damping:.2g}."] if bent else []
    return results, errors, notes
