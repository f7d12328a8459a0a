"""The beam search for the symbols of one lane of a trellis weight, with error feedback in every path."""

# Reference: `search_lane` in nybble_quantize/methods/beam.py, which explains the search.
#
# Layout (fp32 unless stated; T is the steps of a window, and N the matrix's outputs)
#   weights, targets, scales  [T, N]
#   errors     [T, N]     written: the weights less their values
#   symbols    [T, N]     uint8, written. The rows before them hold the lane's settled symbols.
#   lower      [T, T]     the window's part of the Hessian's factor, with any strides; None for no feedback
#   variances  [T]
#   nearest    [16, 256]  int32, from `_nearest_members`
#
# Work: a launch searches a window of steps from one settled path. It writes the best path that it finds, of which the
# last steps only served to look ahead: the next window starts before them. Between launches, torch adds the feedback of
# all settled errors to the next window's targets. So no feedback is left out, and a path carries only a window of it.
#
# Rows are independent. A program has BLOCK_N of them, and a thread holds one path with its errors in registers.
# The paths are kept in the order of their costs.

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble_kernels.cache import cache_triton_binaries
from nybble_kernels.packing import ceil_div
from nybble_kernels.trellis import TrellisCode
from nybble_kernels.triton import ptx

_WINDOW = 64
_LOOK_AHEAD = 32  # with 24, the error on Gaussian weights was up to 2% larger
_PATHS_PER_PROGRAM = 32  # of all its rows together, if a row has no more
_WARPS = {32: 2, 64: 8}  # by paths, where one is too few: ranking compares each branch of a row with every other
_BINS = tl.constexpr(256)  # of targets: half a unit each, around zero. Values are integers, so no bin holds a tie.
_BRANCH_MASK = tl.constexpr(127)  # the low bits of a cost, which hold the branch's number
_SYMBOL_MASK = tl.constexpr(63)  # the low bits of an error, which hold the symbol


@triton.jit
def _settled_state(symbols_ptr, num_settled, n, N):
    """The last three symbols before the window, a byte each, with the newest lowest."""
    state = tl.zeros(n.shape, tl.int32)
    for back in tl.static_range(3):
        symbol = tl.load(symbols_ptr - (back + 1) * N + n, n < tl.where(back < num_settled, N, 0), other=0)
        state |= symbol.to(tl.int32) << 8 * back
    return state


@triton.jit
def _across(x):
    """[rows, paths] -> [paths, rows, 1], so that each path meets all those of its row along axis 0."""
    return tl.trans(x)[:, :, None]


@triton.jit
def _value(branch):
    """The value in the second byte of a half of `nearest`."""
    return (branch << 16 >> 24).to(tl.float32)


@triton.jit
def _key(costs, miss, variance, number):
    """A branch's cost, whose bits order as an integer's do. Its number makes it unique, whatever the inputs."""
    return (costs + variance * miss * miss).to(tl.int32, bitcast=True) & ~_BRANCH_MASK | number


@triton.jit
def _count_below(keys, first, second):
    return tl.sum((_across(first) < keys[None]).to(tl.int32) + (_across(second) < keys[None]).to(tl.int32), 0)


@triton.jit
def _least_half(first, second, path):
    """The least keys of each row among two [rows, paths] tensors, in order."""
    chosen = tl.sum(tl.where(_across(_count_below(first, first, second)) == path[None], _across(first), 0), 0)
    return chosen + tl.sum(tl.where(_across(_count_below(second, first, second)) == path[None], _across(second), 0), 0)


@triton.jit
def _repeats_a_better_path(states, path):
    return tl.min(tl.where(_across(states) == states[None], _across(path), path[None]), 0) < path


@triton.jit(
    do_not_specialize=["T", "N", "num_settled", "memory", "stride_row", "stride_column"],
    do_not_specialize_on_alignment=[
        "weights_ptr", "targets_ptr", "scales_ptr", "errors_ptr", "symbols_ptr", "lower_ptr", "variances_ptr",
    ],
)  # fmt: skip
def _search_window(
    weights_ptr, targets_ptr, scales_ptr, errors_ptr, symbols_ptr, lower_ptr, variances_ptr, nearest_ptr,
    T, N, num_settled, memory, stride_row, stride_column,
    WINDOW: tl.constexpr, BLOCK_N: tl.constexpr, PATHS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    n, path = tl.broadcast(rows[:, None], tl.arange(0, PATHS)[None, :])
    steps = tl.arange(0, WINDOW)
    oldest_shift = 8 * (memory - 1)
    subset_bits = 0x0F0F0F >> 8 * (3 - memory)  # those of a state that decide the values ahead

    states = _settled_state(symbols_ptr, num_settled, n, N)
    costs = tl.where(path == 0, 0.0, float("inf"))
    trails = tl.zeros((WINDOW, BLOCK_N, PATHS), tl.int32)  # each step's error and symbol
    for step in range(T):
        weight = tl.load(weights_ptr + step * N + n, n < N, other=0.0)
        target = tl.load(targets_ptr + step * N + n, n < N, other=0.0)
        scale = tl.load(scales_ptr + step * N + n, n < N, other=0.0)
        variance = tl.load(variances_ptr + step)
        if lower_ptr is not None:
            shares = tl.load(lower_ptr + step * stride_row + steps * stride_column, steps < step, other=0.0)
            target += tl.sum(trails.to(tl.float32, bitcast=True) * shares[:, None, None], 0)

        place = 2 * target / tl.where(scale == 0, 1.0, scale) + _BINS // 2
        place = tl.where(place > 0, tl.minimum(place, _BINS - 1), 0)  # NaN too becomes 0
        branches = tl.load(nearest_ptr + (states & 15) * _BINS + place.to(tl.int32))
        first = _key(costs, target - scale * _value(branches), variance, 2 * path)
        second = _key(costs, target - scale * _value(branches >> 16), variance, 2 * path + 1)
        keys = _least_half(first, second, path)

        parents = (keys & _BRANCH_MASK) >> 1
        branch = tl.gather(branches, parents, 1) >> 16 * (keys & 1)
        states = tl.gather(states, parents, 1)
        symbol = (branch ^ states >> oldest_shift) & _SYMBOL_MASK
        states = states << 8 | symbol
        error = weight - scale * _value(branch)
        record = error.to(tl.int32, bitcast=True) & ~_SYMBOL_MASK | symbol
        trails = tl.gather(trails, tl.broadcast_to(parents[None], trails.shape), 2)
        trails = tl.where(steps[:, None, None] == step, record[None], trails)

        costs = (keys & ~_BRANCH_MASK).to(tl.float32, bitcast=True)
        costs -= tl.min(costs, 1, keep_dims=True)  # so that the bits left to a cost tell the paths apart
        costs = tl.where(_repeats_a_better_path(states & subset_bits, path), float("inf"), costs)

    best = tl.sum(tl.where(path[None] == 0, trails, 0), 2)
    offsets = steps[:, None] * N + rows[None, :]
    live = (steps < T)[:, None] & (rows < N)[None, :]
    tl.store(symbols_ptr + offsets, (best & _SYMBOL_MASK).to(tl.uint8), live)
    tl.store(errors_ptr + offsets, (best & ~_SYMBOL_MASK).to(tl.float32, bitcast=True), live)


def search_lane(
    weights: Tensor,
    targets: Tensor,
    scales: Tensor,
    lower: Tensor | None,
    variances: Tensor,
    code: TrellisCode,
    num_paths: int,
) -> Tensor:
    """As its reference. All tensors but `lower` are contiguous, and `num_paths` is a power of two from 2 to 64."""
    cache_triton_binaries()
    num_steps, N = weights.shape
    symbols = torch.empty((num_steps, N), dtype=torch.uint8, device=weights.device)
    errors = torch.empty((num_steps, N), dtype=torch.float32, device=weights.device)
    nearest = _nearest_members(code, weights.device)
    block_n = max(1, _PATHS_PER_PROGRAM // num_paths)
    with torch.cuda.device(weights.device if weights.is_cuda else -1):
        for start in range(0, max(1, num_steps - _LOOK_AHEAD), _WINDOW - _LOOK_AHEAD):
            window = slice(start, start + _WINDOW)
            own_targets, own_lower, strides = targets[window], None, (0, 0)
            if lower is not None:
                own_targets = torch.addmm(own_targets, lower[window, :start], errors[:start])
                own_lower, strides = lower[window, window], (lower.stride(0), lower.stride(1))
            _search_window[(ceil_div(N, block_n),)](
                weights[window], own_targets, scales[window], errors[window], symbols[window], own_lower,
                variances[window], nearest, len(own_targets), N, start, code.memory, *strides,
                WINDOW=_WINDOW, BLOCK_N=block_n, PATHS=num_paths,
                num_warps=_WARPS.get(num_paths, 1), enable_fp_fusion=True, **ptx.register_limit(255),
            )  # fmt: skip
    return symbols


@cache
def _nearest_members(code: TrellisCode, device: torch.device) -> Tensor:
    """For each of `code.subsets()` and each bin, four bytes: the nearest member and its value, then the next's."""
    subsets = code.subsets()
    middles = (torch.arange(_BINS.value, device="cpu") - _BINS.value // 2 + 0.5) / 2
    distances = (middles[:, None] - subsets[:, None, :]).abs()  # [subset, bin, member]
    members = distances.argsort(dim=2, stable=True)[..., :2]
    values = subsets.gather(1, members.flatten(1)).view(members.shape)
    return torch.stack([members.to(torch.int8), values], dim=3).flatten(2).view(torch.int32)[..., 0].to(device)
