"""Applies a recipe's steps to stored matrices in chunks of rows, so that even a head needs little memory."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nybble_kernels.packing import CHUNK_WEIGHTS, HOST_CHUNK_WEIGHTS, row_chunks
from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import Weight, stack_rows
from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.lazy import LazyWeight
from nybble_quantize.calibration.backends import kernels_for
from nybble_quantize.calibration.experts import ExpertInputs
from nybble_quantize.calibration.rotation import (
    balanced_scales,
    block_size,
    feedback_scales,
    random_signs,
    transform_weights,
)
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.methods.awq import searched_scales
from nybble_quantize.methods.rounding import feedback_factor, round_weights, uses_hessian
from nybble_quantize.methods.steps import Steps

CPU = torch.device("cpu")
GPTQ_ROWS = 4096  # GPTQ's steps are each over a column, and short ones leave even a CPU idle
_SAMPLED_ROWS = 256  # enough for a matrix's error to two digits, and for the sizes of its columns
_LARGEST_WEIGHT = 2000  # scaling and rotating can make a weight thirty times larger, and fp16 ends at 65,504


def check_finite(name: str, values: Tensor) -> None:
    """Refuse a tensor that holds NaN or infinity."""
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise NybbleError(f"The source tensor {name} holds NaN or infinity.", "Download or train the model again.")


def oversize_note(module: str, values: Tensor) -> str | None:
    """Why a matrix that has these values must stay dense, if it must."""
    low, high = values.aminmax()
    largest = float(max(-low, high))
    if largest <= _LARGEST_WEIGHT:
        return None
    return f"{module} stays dense: it holds a weight of {largest:.0f}, which is too large for fp16 scales."


def sample_rows(matrix: LazyWeight, device: torch.device) -> Tensor:
    """A few hundred evenly spaced rows of a matrix, in fp32."""
    return matrix.read(_sampled_rows(matrix)).to(device).dequantize()


def choose_transform(
    samples: list[Tensor], weight_format: WeightFormat, inputs: InputStatistics, steps: Steps
) -> InputTransform | None:
    """One input transform for the matrices that share an input, given some rows of each. All count alike."""
    if not steps.transforms:
        return None
    rows = torch.cat([sample / sample.norm().clamp_min(1e-30) for sample in samples])
    if steps.scales == "none":
        scales = torch.ones_like(inputs.energy)
    elif steps.scales == "searched":
        unit_rms_rows = rows[:: len(samples)] * math.sqrt(rows.numel())
        scales = searched_scales(unit_rms_rows, weight_format, inputs, steps)
    elif uses_hessian(inputs, steps):
        scales = feedback_scales(inputs.energy, rows.square().sum(0))
    else:
        scales = balanced_scales(inputs.energy, rows.square().sum(0))
    if not steps.rotate:
        return InputTransform(scale=scales)
    width = len(scales)
    return InputTransform(
        scale=scales * random_signs(width, scales.device), hadamard=block_size(width, steps.hadamard_size)
    )


def quantize_matrices(
    matrices: Mapping[str, LazyWeight],
    formats: Mapping[str, WeightFormat | None],
    inputs: InputStatistics,
    steps: Steps,
    experts: ExpertInputs | None = None,
) -> tuple[dict[str, InMemoryWeight], dict[str, float], list[str]]:
    """Quantize matrices that share an input. One whose format is None stays as it is. `inputs` is used up.

    With `experts`, each expert's rows are fitted to its own inputs, and `inputs` are those of all together.
    Returns the results, their relative RMS errors, and notes of where the recipe had to be bent.
    """
    results: dict[str, InMemoryWeight] = {}
    errors = dict.fromkeys(matrices, 0.0)
    chosen: dict[str, WeightFormat] = {}
    for name, matrix in matrices.items():
        weight_format = formats[name]
        if weight_format is None:
            results[name] = InMemoryWeight(matrix.read())
        else:
            chosen[name] = weight_format
    if not chosen:
        return results, errors, []

    first = next(iter(chosen))
    samples = [sample_rows(matrices[name], inputs.energy.device) for name in chosen]
    transform = choose_transform(samples, chosen[first], inputs, steps)
    inputs = inputs.transformed(transform, in_place=True)
    num_parts = 1 if experts is None else experts.num_experts
    rounders = {name: _Rounder(matrices[name], each, transform, steps, num_parts) for name, each in chosen.items()}
    notes = []
    for part in range(num_parts):
        own_inputs = inputs if experts is None else experts.statistics(part, transform, inputs)
        for rounder in rounders.values():
            rounder.round_part(part, own_inputs)
        if own_inputs.raised_damping is not None:
            notes = [f"The Hessian of {first} needed a damping of {own_inputs.raised_damping:.2g}."]
        del own_inputs  # the next expert needs the room
    for name in chosen:
        results[name], errors[name] = rounders.pop(name).finish()
    return results, errors, notes


class _Rounder:
    """Rounds a matrix in equal parts, each against its own statistics: the experts of a stack, or else the whole."""

    def __init__(
        self,
        matrix: LazyWeight,
        weight_format: WeightFormat,
        transform: InputTransform | None,
        steps: Steps,
        num_parts: int,
    ) -> None:
        self._matrix = matrix
        self._format = weight_format
        self._transform = transform
        self._steps = steps
        self._part_shape = (matrix.shape[0] // num_parts, matrix.shape[1])
        self._chunks: list[Weight] = []
        self._error_energy = 0.0
        self._output_energy = 0.0

    def round_part(self, part: int, inputs: InputStatistics) -> None:
        """Call it for each part in order. `inputs` are those behind the transform."""
        num_rows, num_inputs = self._part_shape
        chunk_weights = HOST_CHUNK_WEIGHTS if inputs.energy.is_cpu else CHUNK_WEIGHTS
        if uses_hessian(inputs, self._steps):
            chunk_weights = max(CHUNK_WEIGHTS, GPTQ_ROWS * num_inputs)
        sampled = _sampled_rows(self._matrix)
        for chunk in row_chunks(self._part_shape, chunk_weights):
            start, stop, _ = chunk.indices(num_rows)
            rows = slice(part * num_rows + start, part * num_rows + stop)
            weight = self._matrix.read(rows).to(inputs.energy.device).dequantize()
            weight = _transformed(weight, self._transform)
            if inputs.drift is not None:
                weight = weight + feedback_factor(self._format, inputs, self._steps).solve(inputs.drift[rows])
            rounded = round_weights(weight, self._format, inputs, self._steps)
            self._chunks.append(rounded.to(CPU))
            error = rounded.rows(sampled).dequantize() - weight[sampled]
            self._error_energy += float(inputs.output_energy(error).sum())
            self._output_energy += float(inputs.output_energy(weight[sampled]).sum())
            del weight, rounded  # the next chunk needs the room

    def finish(self) -> tuple[InMemoryWeight, float]:
        """The result and its relative RMS error."""
        transform = None if self._transform is None else self._transform.to(CPU)
        error = math.sqrt(self._error_energy / (self._output_energy or 1))
        return InMemoryWeight(stack_rows(self._chunks), transform), error


def _transformed(weight: Tensor, transform: InputTransform | None) -> Tensor:
    """`transform_weights`, by the CPU's kernel where that applies."""
    kernels = kernels_for(weight)
    if transform is None or kernels is None:
        return transform_weights(weight, transform)
    factors = None if transform.scale is None else transform.scale.reciprocal()
    return kernels.scale_and_rotate(weight, factors, transform.hadamard)


def _sampled_rows(matrix: LazyWeight) -> slice:
    return slice(0, None, max(1, matrix.shape[0] // _SAMPLED_ROWS))
