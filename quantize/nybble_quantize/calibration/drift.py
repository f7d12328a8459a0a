"""Error carry: lets the last matrix of each layer make up for the error that the layers so far have made.

Some of the calibration text also runs through the original model. Drift is what the residual stream has there and
lacks in the quantized model. The part of it that the matrix's inputs predict is added to its weights before rounding.
"""

import torch
from torch import Tensor

from nybble_model.architecture.spec import LayerSpec
from nybble_quantize.calibration.stream import windows_per_batch

MOST_TOKENS = 8192  # that run through the original. It is several times slower than the packed model.
_CARRY = 0.5  # the share of the drift that is made up for; the whole of it overfits the calibration text
_MOST_DRIFT = 2  # times the median token's. Least squares would let a few outliers move the weights for all.


def with_sample_first(windows: list[list[int]]) -> tuple[list[list[int]], int]:
    """The windows in a new order, and how many at its start to run through the original: whole batches, or all."""
    batch_size = windows_per_batch(windows)
    count = batch_size * max(1, MOST_TOKENS // (batch_size * len(windows[0])))
    stride = max(1, len(windows) // count)
    return [window for first in range(stride) for window in windows[first::stride]], count


def can_carry(layer: LayerSpec) -> bool:
    """Whether the layer's output is linear in one matrix."""
    last = layer.sublayers[-1]
    return last.norm_after is None and last.norm_of_sum is None and not last.sites[-1].is_routed


def drift_shares(residual: Tensor, positions: Tensor) -> Tensor:
    """[num_tokens, 1]: how much of each token's drift is to be made up for.

    The next norm divides a token's drift by the size of its residual. Attention sinks, which are first tokens and in
    some layers delimiters too, have both dozens of times larger than other tokens, and would swamp them.
    """
    sizes = residual.norm(dim=1).clamp_min(1e-30)
    shares: Tensor = (sizes.median() / sizes).clamp_max(1)
    return shares.where(positions > 0, 0)[:, None]


class DriftAccumulator:
    """Sums (drift).T @ x over tokens, for a matrix of that shape."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._sum = torch.zeros(shape, device=device)
        self._energy = 0.0

    def add(self, x: Tensor, drift: Tensor) -> None:
        """Count a batch of [num_tokens, K] inputs, and the [num_tokens, N] drift of the matrix's outputs."""
        sizes = drift.norm(dim=1, keepdim=True).clamp_min(1e-30)
        limit = _MOST_DRIFT * sizes.median()
        self._sum.addmm_((drift * (limit / sizes).clamp_max(1)).T, x)
        self._energy += float(x.square().sum(0).mean())

    def finish(self) -> Tensor:
        """`InputStatistics.drift`."""
        return self._sum.mul_(_CARRY / max(self._energy, 1e-30))
