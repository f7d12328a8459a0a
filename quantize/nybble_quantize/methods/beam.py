"""The beam search for the symbols of one lane of a trellis weight, in plain torch.

A path is one choice of the lane's symbols so far. Each step extends every path by the two symbols whose values are
nearest to its target, since the others are rarely any good, and keeps the cheapest paths. A path's target includes the
feedback of its own errors, as in GPTQ, so the search sees what each choice costs the model's outputs.

This is the reference of csrc/trellis_beam.h. There a path keeps only its latest errors to itself, and takes the older
ones from the best path. The two choose other symbols of the same quality.
"""

import torch
from torch import Tensor

from nybble_kernels.trellis import TrellisCode

_NUM_BRANCHES = 2


def search_lane(
    weights: Tensor,
    targets: Tensor,
    scales: Tensor,
    lower: Tensor | None,
    variances: Tensor,
    code: TrellisCode,
    num_paths: int,
) -> Tensor:
    """The [T, N] uint8 symbols of a lane of T inputs in N rows.

    `weights`, `targets` and `scales` are [T, N] fp32, and the targets hold the feedback of earlier lanes. `lower`
    [T, T] and `variances` [T] are the lane's part of a `HessianFactor`. Without `lower` there is no feedback.
    """
    num_steps, num_rows = weights.shape
    subsets = code.subsets().to(weights.device, torch.float32)
    rows = torch.arange(num_rows, device=weights.device)[:, None]
    costs = weights.new_zeros(num_rows, 1)  # [N, paths]
    errors = weights.new_zeros(num_rows, 1, 0)  # [N, paths, steps so far]
    symbols = weights.new_zeros(num_rows, 1, code.memory, dtype=torch.uint8)  # likewise, after the zeros of the start

    for step in range(num_steps):
        own_targets = targets[step, :, None].expand_as(costs)
        if lower is not None:
            own_targets = own_targets + (errors * lower[step, :step]).sum(2)
        values = subsets[symbols[..., -1].long() % len(subsets)] * scales[step, :, None, None]  # [N, paths, members]
        misses, members = (own_targets[..., None] - values).abs().topk(_NUM_BRANCHES, largest=False)
        branch_costs = (costs[..., None] + variances[step] * misses.square()).flatten(1)
        costs, branches = branch_costs.topk(min(num_paths, branch_costs.shape[1]), largest=False)

        parents = branches // _NUM_BRANCHES
        members = members.flatten(1).gather(1, branches)
        symbols = symbols[rows, parents]
        symbols = torch.cat([symbols, (members.byte() ^ symbols[..., -code.memory])[..., None]], dim=2)
        if lower is not None:
            new_errors = weights[step, :, None] - values[rows, parents, members]
            errors = torch.cat([errors[rows, parents], new_errors[..., None]], dim=2)
        costs = costs.masked_fill(_repeats_a_better_path(symbols[..., -code.memory :] % len(subsets)), torch.inf)
    return symbols[:, 0, code.memory :].T


def lane_values(symbols: Tensor, code: TrellisCode) -> Tensor:
    """The [T, N] fp32 values of a lane's symbols, before their scales."""
    subsets = code.subsets().to(symbols.device, torch.float32)
    stream = torch.nn.functional.pad(symbols, (0, 0, code.memory, 0)).int()
    previous, oldest = stream[code.memory - 1 : -1], stream[: -code.memory]
    return subsets[previous % len(subsets), symbols ^ oldest]


def _repeats_a_better_path(states: Tensor) -> Tensor:
    """[N, paths, memory] -> [N, paths]: those with the same values ahead of them as an earlier one."""
    is_same = (states[:, :, None] == states[:, None]).all(3)
    return is_same.tril(-1).any(2)
