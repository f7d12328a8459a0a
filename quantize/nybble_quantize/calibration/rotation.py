"""Input transforms that make a layer easier to round: a scale for each channel, then a Hadamard rotation.

Rotating with random signs spreads a large weight or input over its block, which leaves nearly Gaussian values
(Tseng et al., "QuIP#", 2024). These are the kernels' `prepare` as matrix products, which torch runs far faster.
"""

import math
from functools import cache

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_model.architecture.spec import ModelSpec


def block_size(width: int, hadamard_size: int) -> int:
    """The size of the Hadamard blocks for an input of that width: the largest up to `hadamard_size` that divides it."""
    return math.gcd(width, hadamard_size)


def smaller_block_notes(spec: ModelSpec, hadamard_size: int | None) -> list[str]:
    """A note for each width of input that a requested Hadamard size does not divide."""
    if hadamard_size is None:
        return []
    widths = sorted({site.num_inputs for site in spec.sites()})
    return [
        f"Inputs of width {width} are rotated in blocks of {block_size(width, hadamard_size)}, "
        f"as {hadamard_size} does not divide them."
        for width in widths
        if width % hadamard_size
    ]


def balanced_scales(energy: Tensor, column_energy: Tensor) -> Tensor:
    """[K] factors for the inputs that minimise (input energy) x (weight energy), to which the error is proportional."""
    return (floored(column_energy) / floored(energy)) ** 0.25


def feedback_scales(energy: Tensor, column_energy: Tensor) -> Tensor:
    """[K] factors for rounding with error feedback.

    On the calibration text its error follows the determinant of the Hessian, so it would do to even out the weights'
    columns. On other text it follows the energies more. These lie halfway between that and `balanced_scales`.
    """
    return floored(column_energy) ** 0.375 / floored(energy) ** 0.125


def floored(energy: Tensor) -> Tensor:
    """The energies with a mean near 1 and no value near 0: a channel that looked dead may wake on other text."""
    return energy / energy.mean().clamp_min(1e-30) + 0.01


def random_signs(width: int, device: torch.device) -> Tensor:
    """[width] of 1 and -1, the same in every run."""
    generator = torch.Generator().manual_seed(width)
    bits = torch.randint(2, (width,), generator=generator)
    return (bits * 2.0 - 1).to(device)


def transform_inputs(x: Tensor, transform: InputTransform | None) -> Tensor:
    """Apply a transform that has no gather to the rows of x."""
    if transform is None:
        return x
    if transform.scale is not None:
        x = x * transform.scale
    return _rotate(x, transform.hadamard)


def transform_weights(weight: Tensor, transform: InputTransform | None) -> Tensor:
    """The rows that give the same outputs from transformed inputs."""
    if transform is None:
        return weight
    if transform.scale is not None:
        weight = weight / transform.scale
    return _rotate(weight, transform.hadamard)


def _rotate(x: Tensor, size: int) -> Tensor:
    if size == 1:
        return x
    blocks = x.reshape(-1, size)
    return (blocks @ _hadamard(size).to(x.device)).view(x.shape)


@cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) / math.sqrt(2)
