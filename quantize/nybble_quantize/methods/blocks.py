"""Rounds a matrix to one of GGUF's block types, choosing each group's scale inside GPTQ's error feedback.

Most of what a search for a small group's scale gains is luck: one candidate happens to put levels near the weights.
Feedback moves the weights, and so spoils a search that was made beforehand. Here the groups are rounded one after
another. Each is rounded on every candidate grid, with feedback, and each row keeps the grid that lost least.
"""

import torch
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import Weight
from nybble_quantize.calibration.statistics import HessianFactor, InputStatistics
from nybble_quantize.methods.block_grid import BlockGrid, GroupScales


def group_factor(inputs: InputStatistics, group_size: int) -> HessianFactor:
    """The factor of the Hessian that `round_blocks` uses."""
    return inputs.factor_in(_group_order(inputs.energy, group_size))


def _group_order(energy: Tensor, group_size: int) -> Tensor:
    """[K] inputs in act-order as far as that keeps groups together: the groups by energy, and so within each."""
    by_group = energy.view(-1, group_size)
    groups = by_group.sum(1).argsort(descending=True, stable=True)
    within = by_group[groups].argsort(dim=1, descending=True, stable=True)
    return (groups[:, None] * group_size + within).flatten()


def round_blocks(weight: Tensor, weight_format: WeightFormat, inputs: InputStatistics) -> Weight:
    """Quantize [N, K] fp32 weights. There is error feedback if `inputs` have a Hessian."""
    group_size = weight_format.group_size
    order = _group_order(inputs.energy, group_size)
    factor = None if inputs.hessian is None else group_factor(inputs, group_size)
    importance = inputs.energy[order] + 1e-8 * inputs.energy.max() if factor is None else factor.variances

    errors = weight.T.contiguous()
    grid = BlockGrid(errors, weight_format)
    errors = errors[order]  # [K, N]. Until an input is rounded, its row holds its weights.
    levels = torch.empty_like(errors)
    scales = torch.empty_like(errors[::group_size])
    minimums = torch.zeros_like(scales)
    for index, group in enumerate((order[::group_size] // group_size).tolist()):
        span = slice(index * group_size, (index + 1) * group_size)
        pending, shares = errors[span], None
        if factor is not None:
            pending, shares = _with_feedback(errors, span, factor)
        own_levels, chosen = _round_group(pending, shares, importance[span], grid, group)
        levels[order[span]] = own_levels
        scales[group] = chosen.scales
        if chosen.minimums is not None:
            minimums[group] = chosen.minimums
        errors[span] -= own_levels * scales[group] - minimums[group]
    return grid.pack(levels, GroupScales(scales, minimums if weight_format.has_zeros else None))


def _with_feedback(errors: Tensor, span: slice, factor: HessianFactor) -> tuple[Tensor, Tensor]:
    """A group's weights, moved to make up for the groups before it, and the shares that its inputs pass on.

    Input k is best rounded toward pending[k] - shares[k, :k] @ residuals[:k], where a residual is what rounding
    left of such a target.
    """
    lower = factor.lower[span, span]
    shares = torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
    feedback = factor.lower[span, : span.start] @ errors[: span.start]
    return torch.addmm(errors[span], shares, feedback), shares


def _round_group(
    pending: Tensor, shares: Tensor | None, importance: Tensor, grid: BlockGrid, group: int
) -> tuple[Tensor, GroupScales]:
    """The [group_size, N] levels of a group's weights on the best candidate for each row, and those grids."""
    candidates = grid.candidates(group, pending)
    shifted = pending[:, None] if candidates.minimums is None else pending[:, None] + candidates.minimums
    residuals = (shifted / candidates.scales).flatten(1)  # [group_size, candidates * N], in units of the scale
    if shares is None:
        levels = grid.levels.nearest(residuals)
        residuals -= levels
    else:
        levels = torch.empty_like(residuals)
        for k, target in enumerate(residuals):
            target.addmv_(residuals[:k].T, shares[k, :k], alpha=-1)
            levels[k] = grid.levels.nearest(target)
            target -= levels[k]

    losses = (importance @ residuals.square_()).view_as(candidates.scales) * candidates.scales.square()
    best = losses.min(0, keepdim=True).indices  # [1, N]
    best_levels = levels.view(len(levels), *losses.shape).gather(1, best.expand(len(levels), 1, -1))[:, 0]
    minimums = None if candidates.minimums is None else candidates.minimums.gather(0, best)[0]
    return best_levels, GroupScales(candidates.scales.gather(0, best)[0], minimums)
