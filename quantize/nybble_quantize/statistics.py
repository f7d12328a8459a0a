"""What a method knows about the inputs of a layer."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nybble_model.errors import NybbleError

DAMPING = 0.01  # of the mean diagonal, as in the GPTQ paper


@dataclass(frozen=True, slots=True, kw_only=True)
class Factor:
    order: Tensor  # [K] inputs, from the most energetic to the least
    upper: Tensor  # [K, K] U, where U.T @ U is the inverse of the damped Hessian in that order
    damping: float


class InputStatistics:
    """The sum of x.T @ x over calibration tokens: the Hessian of the layer's squared output error."""

    _STRIP = 512

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, x: Tensor) -> None:
        """x: [num_tokens, K] fp32. The matrix is symmetric, so only strips from the diagonal on are computed."""
        for k in range(0, x.shape[1], self._STRIP):
            self._upper[k : k + self._STRIP, k:].addmm_(x[:, k : k + self._STRIP].T, x[:, k:])

    @cached_property
    def hessian(self) -> Tensor:
        """Scaled to a mean diagonal of 1. No more inputs can be added after this."""
        hessian = self._upper
        del self._upper
        for k in range(self._STRIP, len(hessian), self._STRIP):
            hessian[k : k + self._STRIP, :k] = hessian[:k, k : k + self._STRIP].T
        return hessian.div_(hessian.diagonal().mean().clamp_min(1e-30))

    @cached_property
    def factor(self) -> Factor:
        order = self.hessian.diagonal().argsort(descending=True, stable=True)
        # The Cholesky factor of the reversed matrix, inverted and reversed, is U: one factorisation, not two.
        backwards = order.flip(0)
        for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING, 1000 * DAMPING):
            matrix = self.hessian[backwards[:, None], backwards]
            matrix.diagonal().add_(damping)
            matrix, failure = torch.linalg.cholesky_ex(matrix)
            if not failure:
                inverse = torch.eye(len(matrix), device=matrix.device)
                torch.linalg.solve_triangular(matrix, inverse, upper=False, out=inverse)
                del matrix
                return Factor(order=order, upper=inverse.flip(0, 1).contiguous(), damping=damping)
        raise NybbleError("The model's activations overflow on the calibration text.", "Use --method rtn.")
