import pytest
import torch

from nybble_kernels.packing import WIDTHS
from nybble_quantize.methods.gptq import gptq
from nybble_quantize.methods.rtn import rtn
from nybble_quantize.recipe import Scheme
from nybble_quantize.statistics import InputStatistics
from tests.builders import randn


def statistics_of(x):
    statistics = InputStatistics(x.shape[1], x.device)
    for part in x.split(300):
        statistics.add(part)
    return statistics


def correlated_inputs(num_tokens, width):
    return (randn(num_tokens, 20) @ randn(20, width, seed=1) + randn(num_tokens, width, seed=2)) * randn(width).exp()


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_search_beats_a_grid_from_minimum_to_maximum(bits):
    weight = randn(32, 256)
    groups = weight.view(32, 4, 64)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    plain = (((groups - low) / step).round() * step + low - groups).norm()
    error = (rtn(weight, Scheme(bits=bits, group_size=64), None).dequantize() - weight).norm()
    assert error < plain * (1.2 if bits == 8 else 0.99)  # 8 bits has no zero point and no search


@pytest.mark.parametrize("bits", WIDTHS)
def test_gptq_loses_less_of_the_output_than_rtn(bits):
    x, weight, scheme = correlated_inputs(1000, 200), randn(48, 200, seed=3), Scheme(bits=bits, group_size=64)
    ours, plain = gptq(weight, scheme, statistics_of(x)), rtn(weight, scheme, None)
    assert (x @ (ours.dequantize() - weight).T).norm() < 0.5 * (x @ (plain.dequantize() - weight).T).norm()


def test_the_factor_inverts_the_damped_hessian_in_order_of_energy():
    x = correlated_inputs(900, 1100)
    statistics, hessian = statistics_of(x), (x.T @ x).double()
    hessian /= hessian.diagonal().mean()
    order, upper = statistics.factor.order, statistics.factor.upper.double()
    assert (hessian.diagonal()[order].diff() <= 1e-6).all() and torch.equal(upper, upper.triu())
    damped = hessian[order][:, order] + statistics.factor.damping * torch.eye(1100)
    assert (upper @ damped @ upper.T - torch.eye(1100)).abs().max() < 0.01


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("inputs", [torch.zeros(5, 100), randn(2, 100), randn(1, 100).expand(50, 100) * 1e6])
def test_degenerate_weights_and_inputs_stay_finite_and_close(bits, inputs):
    rows = [torch.zeros(100), torch.full((100,), 0.37), randn(100) * 1e-12, 5 + randn(100) * 1e-3, -randn(100).abs()]
    weight, scheme = torch.stack(rows), Scheme(bits=bits, group_size=32)
    for result in (rtn(weight, scheme, torch.zeros(100)), gptq(weight, scheme, statistics_of(inputs))):
        error = (result.dequantize() - weight).abs().amax(1)
        assert error[0] == 0 and (error <= weight.abs().amax(1) * 0.7 + 1e-7).all()
