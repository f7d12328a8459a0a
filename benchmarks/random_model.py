"""A 4-bit model with random weights, which needs no download. Speed does not depend on the values."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from nybble_kernels.doctor.inputs import random_affine
from nybble_kernels.doctor.shapes import GROUP_SIZE
from nybble_kernels.weights import ALL, AffineWeight
from nybble_model.architecture.families import read_layout
from nybble_model.storage.folder import read_config


@dataclass(frozen=True, slots=True)
class _Matrix:
    weight: AffineWeight
    transform: None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def column_step(self) -> int:
        return self.weight.format.column_step

    def read(self, rows: slice = ALL, columns: slice = ALL) -> AffineWeight:
        return self.weight.rows(rows)


@dataclass(frozen=True, slots=True)
class _Ones:
    size: int

    def read(self) -> Tensor:
        return torch.ones(self.size)


@cache  # the back end makes each layer a copy of its own
def _matrix(shape: tuple[int, int], bits: int) -> _Matrix:
    weight = random_affine(*shape, bits, GROUP_SIZE)
    return _Matrix(replace(weight, scales=weight.scales * shape[1] ** -0.5))  # keeps activations within fp16


class RandomCheckpoint:
    """Random `ModelWeights`, for a decoder on one rank. The head has 6 bits, as `nybble quantize` gives it."""

    def __init__(self, folder: Path) -> None:
        """`folder` holds only a config.json."""
        layout = read_layout(read_config(folder))
        self.layout = layout
        self.spec = layout.spec
        shapes = {name: shape for part in layout.parts() for name, shape in layout.matrices(part).items()}
        self.matrices = {name: _matrix(shape, 6 if name == layout.head else 4) for name, shape in shapes.items()}
        self.vectors = {name: _Ones(size) for part in layout.parts() for name, size in layout.vectors(part).items()}
