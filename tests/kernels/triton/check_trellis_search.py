"""The trellis search against its reference in torch. Run by test_kernels.py."""

import pytest
import torch

from nybble_kernels.trellis import CODES
from nybble_kernels.triton import trellis_search
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_quantize.methods import beam
from tests.builders import randn


def random_lane(num_steps, num_rows, code, *, feedback):
    """The arguments of a search. Inputs that are far apart share errors too, and `lower` lies by columns."""
    scales = (0.5 + randn(num_steps, num_rows, seed=1).abs()) / 100
    weights = randn(num_steps, num_rows) * scales * code.center / 4
    targets = weights + scales * randn(num_steps, num_rows, seed=2) * code.center / 16
    lower = (torch.eye(num_steps) + randn(num_steps, num_steps, seed=3).tril(-1) * num_steps**-0.5).T.contiguous().T
    return weights, targets, scales, lower if feedback else None, randn(num_steps, seed=4).exp()


def losses(symbols, code, weights, targets, scales, lower, variances):
    """What the search minimizes, for each row."""
    rounded = scales * beam.lane_values(symbols, code)
    if lower is not None:
        targets = targets + lower.tril(-1) @ (weights - rounded)
    return variances @ (targets - rounded).square()


@pytest.fixture
def search(device, guarded):
    def run(lane, code, num_paths):
        weights, targets, scales, lower, variances = lane
        lower = None if lower is None else guarded(lower.T, margin=3).T
        arguments = guarded(weights), guarded(targets), guarded(scales), lower, guarded(variances)
        symbols = trellis_search.search_lane(*arguments, code, num_paths).cpu()
        assert symbols.max() < 2**code.bits
        return symbols

    return run


@pytest.fixture
def one_program(monkeypatch):
    """The interpreter's time goes with the programs, and hardly with their size."""
    if INTERPRETED:
        monkeypatch.setattr(trellis_search, "_PATHS_PER_PROGRAM", 256)


@pytest.mark.parametrize(("bits", "num_paths"), [(2, 16), (3, 2), (4, 8), (5, 4), (6, 64)])
def test_within_a_window_most_rows_get_the_references_loss(search, one_program, bits, num_paths):
    # The others part from it where two members of a subset have the same value.
    code = CODES[bits]
    lane = random_lane(12, min(31, 256 // num_paths), code, feedback=bits != 3)
    ours = losses(search(lane, code, num_paths), code, *lane)
    expected = losses(beam.search_lane(*lane, code, num_paths), code, *lane)
    assert torch.isclose(ours, expected, rtol=1e-4).float().mean() >= 0.7


@pytest.mark.parametrize("bits", [2, 4])
def test_the_state_and_the_feedback_carry_over_windows(search, one_program, bits):
    code = CODES[bits]
    lane = random_lane(75, 32, code, feedback=True)
    ours = losses(search(lane, code, 8), code, *lane)
    expected = losses(beam.search_lane(*lane, code, 8), code, *lane)
    assert ours.sum() <= 1.02 * expected.sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_gets_the_same_symbols_beside_any_others(search):
    code = CODES[4]
    weights, targets, scales, lower, variances = random_lane(6, 5, code, feedback=True)
    scales[:, 0], targets[2, 1], targets[2, 2] = 0, torch.nan, 1e30
    together = search((weights, targets, scales, lower, variances), code, 8)
    alone = search((weights[:, 3:], targets[:, 3:], scales[:, 3:], lower, variances), code, 8)
    assert torch.equal(together[:, 3:], alone)
