"""Statistics of a linear layer's inputs: their energy and their Hessian."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_model.errors import NybbleError
from nybble_quantize.calibration.rotation import transform_inputs

_STRIP = 256  # rows of the Hessian that are summed, transformed or reordered at a time
_DAMPING = 0.5
_POWER_ITERATIONS = 6


@dataclass(frozen=True, slots=True, kw_only=True)
class HessianFactor:
    """The damped Hessian in some order of the inputs, as lower.T @ diag(variances) @ lower.

    With e = weight - rounded weight in that order, input k is best rounded toward its target,
    weight[k] + lower[k, :k] @ e[:k]. The loss is then the sum of variances[k] * (target[k] - rounded[k]) ** 2.
    """

    order: Tensor  # [K] inputs, as they are rounded
    lower: Tensor  # [K, K] lower triangular, with ones on its diagonal
    variances: Tensor  # [K]: the part of each input's energy that the inputs after it cannot explain
    damping: float

    def solve(self, rows: Tensor) -> Tensor:
        """[N, K] rows times the inverse of the damped Hessian, all in the natural order."""
        rows = torch.linalg.solve_triangular(self.lower, rows[:, self.order], upper=False, left=False)
        rows = torch.linalg.solve_triangular(self.lower.T, rows.div_(self.variances), upper=True, left=False)
        return rows[:, self.order.argsort()]


@dataclass(frozen=True, kw_only=True)
class InputStatistics:
    """The statistics of a site's inputs x: sums over tokens, in units where the mean energy is 1.

    Without calibration there is only an estimate of `energy`.
    """

    energy: Tensor  # [K] of x ** 2
    hessian: Tensor | None = None  # [K, K] of x.T @ x
    drift: Tensor | None = None  # [N, K] of (what the outputs should gain).T @ x, where error is carried
    num_tokens: int = 0
    _factors: list[HessianFactor] = field(default_factory=list, init=False, repr=False)  # at most the latest

    @cached_property
    def damping(self) -> float:
        """What is added to the Hessian's diagonal: more where few tokens stand for many inputs.

        Feedback moves errors into the directions that the calibration text leaves quiet, where other text is not.
        With the GPTQ paper's 1%, it loses more on such text than rounding without feedback does. The unit is the
        mean energy outside the strongest direction, which all tokens share and which can hold most of the energy.
        """
        assert self.hessian is not None
        bulk_energy = max(1 - _largest_eigenvalue(self.hessian) / len(self.energy), 0.02)
        return bulk_energy * (_DAMPING + len(self.energy) / (2 * self.num_tokens))

    @property
    def raised_damping(self) -> float | None:
        """The damping of the latest factor, if it needed more than the usual."""
        return next((factor.damping for factor in self._factors if factor.damping > self.damping), None)

    def transformed(self, transform: InputTransform | None, *, in_place: bool = False) -> "InputStatistics":
        """The statistics of the inputs after a transform. `in_place` takes over this one's memory, and spoils it."""
        if transform is None:
            return self
        if self.hessian is None:
            energy = self.energy if transform.scale is None else self.energy * transform.scale.square()
            blocks = energy.view(-1, transform.hadamard)
            return InputStatistics(energy=blocks.mean(1, keepdim=True).expand_as(blocks).flatten())

        rows = _transform_rows(
            self.hessian, transform, out=self.hessian if in_place else torch.empty_like(self.hessian)
        )
        hessian = rows.copy_(_transform_rows(rows.T, transform, out=torch.empty_like(rows)))
        unit = hessian.diagonal().mean().clamp_min(1e-30)
        hessian.div_(unit)
        drift = self.drift
        if drift is not None:
            drift = _transform_rows(drift, transform, out=drift if in_place else torch.empty_like(drift)).div_(unit)
        return InputStatistics(energy=hessian.diagonal(), hessian=hessian, drift=drift, num_tokens=self.num_tokens)

    def output_energy(self, weight: Tensor) -> Tensor:
        """[N]: the mean square of each row's output."""
        weighted = weight * self.energy if self.hessian is None else weight @ self.hessian
        return (weighted * weight).sum(1).clamp_min(0)

    @property
    def factor(self) -> HessianFactor:
        """The factor that goes from the most energetic input to the least (act-order)."""
        return self.factor_in(self.energy.argsort(descending=True, stable=True))

    def factor_in(self, order: Tensor) -> HessianFactor:
        """Raises the damping tenfold, up to three times, until the Hessian can be factored. Keeps the result."""
        assert self.hessian is not None
        if self._factors and torch.equal(self._factors[0].order, order):
            return self._factors[0]
        self._factors.clear()
        for damping in (self.damping * 10**power for power in range(4)):
            factor = _factorize(self.hessian, order, damping)
            if factor is not None:
                self._factors.append(factor)
                return factor
        raise NybbleError("The model's activations overflow on the calibration text.", "Use --samples 0.")


def _largest_eigenvalue(hessian: Tensor) -> float:
    """By power iteration, from the column of the most energetic input."""
    vector = hessian[hessian.diagonal().argmax()]
    for _ in range(_POWER_ITERATIONS):
        vector = hessian @ torch.nn.functional.normalize(vector, dim=0)
    return float(vector.norm())


def _transform_rows(matrix: Tensor, transform: InputTransform, *, out: Tensor) -> Tensor:
    """A strip at a time, since each step of a transform makes a copy of what it is given."""
    for k in range(0, len(matrix), _STRIP):
        out[k : k + _STRIP] = transform_inputs(matrix[k : k + _STRIP], transform)
    return out


def _factorize(hessian: Tensor, order: Tensor, damping: float) -> HessianFactor | None:
    """It is the Cholesky factor of the matrix in the opposite order, reversed. None if there is none."""
    backwards = order.flip(0)
    matrix = torch.empty_like(hessian).T  # LAPACK factors a matrix in place only if it is stored by columns
    for k in range(0, len(order), _STRIP):  # one index for both axes would be expanded to [K, K] int64 on a GPU
        matrix.T[k : k + _STRIP] = hessian[backwards[k : k + _STRIP]][:, backwards]
    matrix.diagonal().add_(damping)
    failure = torch.empty((), dtype=torch.int32, device=matrix.device)
    torch.linalg.cholesky_ex(matrix, out=(matrix, failure))
    if failure:
        return None
    lower = matrix.T.flip(0, 1)
    pivots = lower.diagonal().clone()
    return HessianFactor(order=order, lower=lower.div_(pivots[:, None]), variances=pivots.square(), damping=damping)


class StatisticsAccumulator:
    """Gathers `InputStatistics`, a batch at a time."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)
        self._num_tokens = 0

    def add(self, x: Tensor) -> None:
        """Count a batch of inputs, [num_tokens, width] fp32."""
        self._num_tokens += len(x)
        for k in range(0, x.shape[1], _STRIP):  # the matrix is symmetric, so only strips from the diagonal on
            self._upper[k : k + _STRIP, k:].addmm_(x[:, k : k + _STRIP].T, x[:, k:])

    def mean_energy(self) -> float:
        """The mean energy so far, which `finish` divides by."""
        return float(self._upper.diagonal().mean())

    def finish(self) -> InputStatistics:
        """The statistics. They take over its memory, so nothing can be added after this."""
        unit = max(self.mean_energy(), 1e-30)
        hessian = self._upper.div_(unit)
        del self._upper
        for k in range(_STRIP, len(hessian), _STRIP):
            hessian[k : k + _STRIP, :k] = hessian[:k, k : k + _STRIP].T
        return InputStatistics(energy=hessian.diagonal(), hessian=hessian, num_tokens=self._num_tokens)
