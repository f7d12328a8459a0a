import itertools
import random

import pytest
import torch

from nybble_kernels.packing import WIDTHS
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import DenseWeight
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.lazy import fold
from nybble_quantize.allocation.knapsack import allocate
from nybble_quantize.allocation.schemes import SchemeOptions
from nybble_quantize.calibration.rotation import transform_inputs
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.job.recipe import METHODS, Recipe
from nybble_quantize.methods.higgs import higgs
from nybble_quantize.methods.rtn import rtn
from nybble_quantize.methods.solver import quantize_matrices
from tests.builders import randn, random_transform


def inputs_of(x):
    sums = StatisticsAccumulator(x.shape[1], x.device)
    for rows in torch.arange(len(x)).split(300):
        sums.add(x[rows])
    return sums.finish()


def correlated_inputs(num_tokens, width):
    return (randn(num_tokens, 20) @ randn(20, width, seed=1) + randn(num_tokens, width, seed=2)) * randn(width).exp()


def rounded(weight, steps, bits, inputs, group_size=64):
    """Dequantized, in the space of the original."""
    scheme = SchemeOptions(Recipe(custom_steps=steps, group_size=group_size), 0, []).plain(bits)
    held = quantize_matrices({"w": InMemoryWeight(DenseWeight(weight))}, {"w": scheme}, inputs, steps)[0]["w"]
    return fold(held.weight.dequantize(), held.transform, weight.shape[1])


def min_max_error(weight, bits):
    groups = weight.view(len(weight), -1, 64)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low - groups).flatten(1)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_searches_beat_a_grid_from_minimum_to_maximum(bits):
    weight, even = randn(32, 256), InputStatistics(energy=torch.ones(256))
    plain = min_max_error(weight, bits)
    with_zeros, without = (
        rtn(weight, WeightFormat(bits=bits, group_size=64, has_zeros=z), even) for z in (True, False)
    )
    assert (with_zeros.dequantize() - weight).norm() < 0.99 * plain.norm()
    assert (without.dequantize() - weight).norm() < 1.12 * plain.norm()
    assert (rounded(weight, METHODS["hqq"], bits, even) - weight).abs().mean() < 0.99 * plain.abs().mean()


@pytest.mark.parametrize(("bits", "published"), [(2, 0.327), (3, 0.172), (4, 0.088)])
def test_the_grid_of_pairs_is_as_good_as_the_published_one(bits, published):
    weight = randn(64, 1024)
    result = higgs(weight, WeightFormat(type="codebook", bits=2 * bits, group_size=256, weights_per_code=2))
    assert (result.dequantize() - weight).norm() / weight.norm() < 1.01 * published


@pytest.mark.parametrize("bits", WIDTHS)
def test_calibrated_methods_lose_less_of_the_output_than_rtn(bits):
    x, weight = correlated_inputs(4000, 200), randn(48, 200, seed=3)
    losses = {
        method: (x @ (rounded(weight, METHODS[method], bits, inputs) - weight).T).norm()
        for method in ("rtn", "awq", "gptq", "auto")
        for inputs in [InputStatistics(energy=torch.ones(200)) if method == "rtn" else inputs_of(x)]
    }
    assert losses["awq"] < 0.7 * losses["rtn"] and max(losses["gptq"], losses["auto"]) < 0.55 * losses["rtn"]


def test_the_fast_transform_is_the_kernels():
    x, transform = randn(5, 192), random_transform(192, permute=False, scale=True, hadamard=64)
    torch.testing.assert_close(transform_inputs(x, transform), ReferenceBackend().prepare(x, transform))


def test_the_factor_gives_the_damped_hessian_in_order_of_energy():
    x = correlated_inputs(900, 600)
    factor, hessian = inputs_of(x).factor, (x.T @ x).double()
    hessian /= hessian.diagonal().mean()
    order, lower = factor.order, factor.lower.double()
    assert (hessian.diagonal()[order].diff() <= 1e-6).all() and torch.equal(lower, lower.tril())
    damped = hessian[order][:, order] + factor.damping * torch.eye(600)
    torch.testing.assert_close(lower.T * factor.variances @ lower, damped, atol=1e-4, rtol=1e-4)


def test_a_hessian_that_is_not_positive_definite_is_damped_more_and_noted():
    inputs = InputStatistics(
        energy=torch.ones(64),
        hessian=1.5 * torch.eye(64).roll(1, 0).add(torch.eye(64).roll(-1, 0)) + torch.eye(64),
        num_tokens=9999,
    )
    matrices, schemes = {"w": InMemoryWeight(DenseWeight(randn(4, 64)))}, {"w": WeightFormat(bits=4, group_size=32)}
    _, errors, notes = quantize_matrices(matrices, schemes, inputs, METHODS["gptq"])
    assert notes == ["The Hessian of w needed a damping of 4.7."] and errors["w"] < 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("x", [torch.zeros(5, 100), randn(2, 100), randn(1, 100).expand(50, 100) * 1e6])
def test_degenerate_weights_and_inputs_stay_finite_and_close(method, x):
    rows = [torch.zeros(100), torch.full((100,), 0.37), randn(100) * 1e-12, 5 + randn(100) * 1e-3, -randn(100).abs()]
    for weight, bits in itertools.product((torch.stack(rows), torch.zeros(3, 100)), (2, 4, 8)):
        inputs = inputs_of(x) if METHODS[method].calibrates else InputStatistics(energy=torch.zeros(100))
        error = (rounded(weight, METHODS[method], bits, inputs) - weight).norm(dim=1)
        assert error[0] == 0 and (error <= 0.7 * weight.norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize("seed", range(20))
def test_an_allocation_keeps_its_budget_and_is_near_the_best(seed):
    rng = random.Random(seed)
    layers = [(rng.randrange(1, 4), rng.uniform(0.1, 10)) for _ in range(5)]
    choices = [[(size * bits, weight * 4.0**-bits) for bits in WIDTHS] for size, weight in layers]
    budget = rng.uniform(2, 8) * sum(size for size, _ in layers)
    nbytes, loss = map(sum, zip(*map(list.__getitem__, choices, allocate(choices, budget)), strict=True))
    totals = [tuple(map(sum, zip(*picks, strict=True))) for picks in itertools.product(*choices)]
    assert nbytes <= budget and loss <= 1.25 * min(total for spent, total in totals if spent <= budget)
