"""Statistics of a linear layer's inputs: their energy, their Hessian and their drift."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nybble_kernels.transform import InputTransform
from nybble_model.errors import NybbleError
from nybble_quantize.calibration.rotation import transform_inputs

_STRIP = 256  # rows of the Hessian that are summed, transformed or reordered at a time
_CARRY = 0.5  # the share of the drift that is made up for; the whole of it overfits the calibration text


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

    Without calibration there is only an estimate of `energy`. Drift is what the original model has
    and the quantized one so far lacks.
    """

    energy: Tensor  # [K] of x ** 2
    hessian: Tensor | None = None  # [K, K] of x.T @ x
    input_drift: Tensor | None = None  # [K, K] of (the drift of x).T @ x
    output_drift: Tensor | None = None  # [N, K] of (the drift of the layer's output).T @ x
    num_tokens: int = 0
    _factors: list[HessianFactor] = field(default_factory=list, init=False, repr=False)  # at most the latest

    @property
    def damping(self) -> float:
        """What is added to the Hessian's diagonal: more where few tokens stand for many inputs.

        The GPTQ paper's 1% trusts the calibration text too far.
        """
        return 0.06 + len(self.energy) / (4 * self.num_tokens)

    def transformed(self, transform: InputTransform | None, *, in_place: bool = False) -> "InputStatistics":
        """The statistics of the inputs after a transform. `in_place` takes over this one's memory, and spoils it."""
        if transform is None:
            return self
        if self.hessian is None:
            energy = self.energy if transform.scale is None else self.energy * transform.scale.square()
            blocks = energy.view(-1, transform.hadamard)
            return InputStatistics(energy=blocks.mean(1, keepdim=True).expand_as(blocks).flatten())

        def transform_rows(matrix: Tensor) -> Tensor:
            return _transform_rows(matrix, transform, out=matrix if in_place else torch.empty_like(matrix))

        def transform_columns(matrix: Tensor) -> Tensor:
            """Overwrites the matrix with the transpose of the result."""
            return matrix.copy_(_transform_rows(matrix.T, transform, out=torch.empty_like(matrix)))

        hessian = transform_columns(transform_rows(self.hessian))
        unit = hessian.diagonal().mean().clamp_min(1e-30)
        input_drift = None
        if self.input_drift is not None:
            input_drift = transform_columns(transform_rows(self.input_drift).div_(unit)).T
        output_drift = None
        if self.output_drift is not None:
            output_drift = transform_rows(self.output_drift).div_(unit)
        hessian.div_(unit)
        return InputStatistics(
            energy=hessian.diagonal(),
            hessian=hessian,
            input_drift=input_drift,
            output_drift=output_drift,
            num_tokens=self.num_tokens,
        )

    def carried(self, weight: Tensor, rows: slice) -> Tensor:
        """Those rows of the layer, moved toward the weights that would best undo the drift."""
        if self.output_drift is not None:
            pull = self.output_drift[rows]
        elif self.input_drift is not None:
            pull = weight @ self.input_drift
        else:
            return weight
        return weight.add(self.factor.solve(pull), alpha=_CARRY)

    def output_energy(self, weight: Tensor) -> Tensor:
        """[N]: the mean square of each row's output."""
        weighted = weight * self.energy if self.hessian is None else weight @ self.hessian
        return (weighted * weight).sum(1).clamp_min(0)

    @property
    def factor(self) -> HessianFactor:
        """The latest factor, or else the one that goes from the most energetic input to the least (act-order)."""
        if self._factors:
            return self._factors[0]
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
    """Gathers `InputStatistics`, a batch at a time. Every argument is [num_tokens, width] fp32."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)
        self._drifts: dict[str, Tensor] = {}
        self._num_tokens = 0

    def add(self, x: Tensor, **drifts: Tensor) -> None:
        """Count a batch of inputs. `drifts` are named as in `InputStatistics`."""
        self._num_tokens += len(x)
        for k in range(0, x.shape[1], _STRIP):  # the matrix is symmetric, so only strips from the diagonal on
            self._upper[k : k + _STRIP, k:].addmm_(x[:, k : k + _STRIP].T, x[:, k:])
        for name, drift in drifts.items():
            if name in self._drifts:
                self._drifts[name].addmm_(drift.T, x)
            else:
                self._drifts[name] = drift.T @ x

    def mean_energy(self) -> float:
        """The mean energy so far, which `finish` divides by."""
        return float(self._upper.diagonal().mean())

    def finish(self) -> InputStatistics:
        """The statistics. They take over its memory, so nothing can be added after this."""
        unit = max(self.mean_energy(), 1e-30)
        hessian = self._upper.div_(unit)
        drifts = {name: drift.div_(unit) for name, drift in self._drifts.items()}
        del self._upper, self._drifts
        for k in range(_STRIP, len(hessian), _STRIP):
            hessian[k : k + _STRIP, :k] = hessian[:k, k : k + _STRIP].T
        return InputStatistics(energy=hessian.diagonal(), hessian=hessian, num_tokens=self._num_tokens, **drifts)
