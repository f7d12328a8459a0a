"""Applies a method to stored matrices in chunks of rows, so that even a vocabulary-sized one needs little memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.weights import AffineWeight, stack_rows
from nybble_model.errors import NybbleError
from nybble_model.formats.lazy import LazyWeight
from nybble_quantize.methods.gptq import gptq
from nybble_quantize.methods.rtn import rtn
from nybble_quantize.recipe import Scheme
from nybble_quantize.statistics import InputStatistics

_CHUNK_WEIGHTS = 1 << 24
_MEASURED_ROWS = 256  # enough to give a layer's error to two digits


@dataclass(frozen=True, slots=True)
class Quantized:
    weight: AffineWeight  # on the CPU
    error: float  # relative RMS


def row_chunks(shape: tuple[int, int], max_weights: int = _CHUNK_WEIGHTS) -> Iterator[slice]:
    step = max(1, max_weights // shape[1])
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def check_range(name: str, values: Tensor) -> None:
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise NybbleError(f"The source tensor {name} holds NaN or infinity.", "Download or train the model again.")
    if max(-low, high) > 60_000:
        raise NybbleError(f"The source tensor {name} has values too large for fp16 scales.", "Serve it unquantized.")


def quantize_matrices(
    matrices: Mapping[str, LazyWeight], scheme: Scheme, inputs: InputStatistics | Tensor | None, device: torch.device
) -> dict[str, Quantized]:
    """Matrices that share an input, as one stack of rows. With statistics by GPTQ, otherwise by RTN."""
    packed = []
    for chunk in _stacked_chunks(matrices, device):
        weight = gptq(chunk, scheme, inputs) if isinstance(inputs, InputStatistics) else rtn(chunk, scheme, inputs)
        packed.append(weight.to(torch.device("cpu")))
    stack, start, results = stack_rows(packed), 0, {}
    assert isinstance(stack, AffineWeight)
    for name, matrix in matrices.items():
        weight = stack.rows(torch.arange(start, start + matrix.shape[0]))
        start += matrix.shape[0]
        rows = slice(0, None, max(1, matrix.shape[0] // _MEASURED_ROWS))
        original = matrix.read(rows).dequantize().to(device)
        error = _size(weight.rows(rows).dequantize().to(device) - original, inputs) / (_size(original, inputs) or 1)
        results[name] = Quantized(weight, error)
    return results


def _stacked_chunks(matrices: Mapping[str, LazyWeight], device: torch.device) -> Iterator[Tensor]:
    held: list[Tensor] = []
    for name, matrix in matrices.items():
        for rows in row_chunks(matrix.shape):
            values = matrix.read(rows).to(device).dequantize()
            check_range(f"{name}.weight", values)
            if held and sum(map(Tensor.numel, held)) + values.numel() > _CHUNK_WEIGHTS:
                yield torch.cat(held)
                held = []
            held.append(values)
    yield torch.cat(held)


def _size(weight: Tensor, inputs: InputStatistics | Tensor | None) -> float:
    """The norm of the layer's outputs if its inputs are known, otherwise of its weights."""
    weighted = weight @ inputs.hessian if isinstance(inputs, InputStatistics) else weight
    return float((weighted * weight).sum().clamp_min(0).sqrt())
