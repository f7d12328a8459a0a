"""The trellis search: its torch code, and the CPU's kernel on each instruction set."""

from functools import cache

import pytest
import torch

from nybble_kernels.cpu.quantizing import QuantizingKernels
from nybble_kernels.doctor.inputs import randn
from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import stack_rows
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.methods import trellis as method
from nybble_quantize.methods.gptq import gptq
from nybble_quantize.methods.steps import PATH_COUNTS
from nybble_quantize.methods.trellis import trellis, typical_error


def trellis_format(bits, group_size=128):
    return WeightFormat(type="trellis", bits=bits, group_size=group_size)


@cache
def correlated_inputs(width):
    """Inputs whose spectrum falls as a power law, as a model's do."""
    mixing = randn(width, width, seed=1) / torch.arange(1, width + 1)[:, None]
    accumulator = StatisticsAccumulator(width, torch.device("cpu"))
    accumulator.add(randn(2 * width, width, seed=2) @ mixing)
    gathered = accumulator.finish()
    return InputStatistics(energy=gathered.energy, hessian=gathered.hessian, num_tokens=100 * width)


def plain_inputs(width):
    return InputStatistics(energy=torch.ones(width))


def loss(rounded, weight, inputs):
    """What the methods minimize: the outputs' error, with the damping's share of the weights' own."""
    errors = rounded.dequantize() - weight
    return float(inputs.output_energy(errors).sum() + inputs.damping * errors.square().sum())


@pytest.fixture
def use(monkeypatch):
    """Makes the search run on a native module, or in torch for None."""

    def use(native):
        kernels = None if native is None else QuantizingKernels(native)
        monkeypatch.setattr(method, "kernels_for", lambda weight, portable: kernels)

    return use


@pytest.mark.parametrize("bits", CODES)
def test_the_kernel_finds_the_values_that_torch_finds_while_both_see_every_path(native, use, bits):
    """Lanes of up to 4 steps have at most 16 paths. The tables' repeated values leave ties, so rows may differ."""
    weight = randn(37, 29, seed=bits)
    inputs = InputStatistics(energy=randn(29).exp())
    results = []
    for module in (native, None):
        use(module)
        results.append(trellis(weight, trellis_format(bits), inputs).dequantize())
    assert (results[0] == results[1]).float().mean() > 0.8


def loss_with_feedback(bits):
    weight, inputs = randn(19, 323, seed=bits), correlated_inputs(323)
    return loss(trellis(weight, trellis_format(bits), inputs, num_paths=8), weight, inputs)


@cache
def loss_in_torch(bits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method, "kernels_for", lambda weight, portable: None)
        return loss_with_feedback(bits)


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_the_kernel_loses_as_little_as_torch(native, use, bits):
    use(native)
    assert loss_with_feedback(bits) == pytest.approx(loss_in_torch(bits), rel=0.12)


def test_rows_get_the_same_bytes_in_any_chunks_on_any_threads(native, use, monkeypatch):
    use(native)
    weight, inputs = randn(70, 323) * torch.logspace(-3, 2, 70)[:, None], correlated_inputs(323)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    whole = trellis(weight, trellis_format(3), inputs, num_paths=2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    parts = stack_rows([trellis(part, trellis_format(3), inputs, num_paths=2) for part in weight.split([1, 36, 33])])
    assert torch.equal(whole.codes, parts.codes) and torch.equal(whole.scales, parts.scales)


@pytest.mark.parametrize("width", [1, 7, 130])
@pytest.mark.parametrize("in_torch", [False, True])
def test_awkward_rows_stay_near_their_weights(use, width, in_torch):
    if in_torch:
        use(None)
    weight = randn(6, width)
    weight[0], weight[1], weight[2, width // 2] = 0, 0.25, 2000
    weight[3] *= 1e-4
    for inputs in (correlated_inputs(width), InputStatistics(energy=torch.zeros(width))):
        errors = trellis(weight, trellis_format(4), inputs).dequantize() - weight
        assert (errors.norm(dim=1) <= 0.35 * weight.norm(dim=1)).all()


@pytest.mark.parametrize("bits", CODES)
def test_the_typical_errors_are_those_of_gaussian_weights(bits):
    weight = randn(16, 2048, seed=bits)
    for num_paths in PATH_COUNTS:
        rounded = trellis(weight, trellis_format(bits, 1024), plain_inputs(2048), num_paths=num_paths)
        assert (rounded.dequantize() - weight).square().mean() == pytest.approx(
            typical_error(bits, num_paths), rel=0.07
        )


@pytest.mark.parametrize("bits", CODES)
def test_it_loses_less_than_gptq_at_the_same_size(bits):
    weight, inputs = randn(32, 512, seed=bits), correlated_inputs(512)
    affine = gptq(weight, WeightFormat(bits=bits, group_size=128), inputs)
    assert loss(trellis(weight, trellis_format(bits), inputs), weight, inputs) < 0.8 * loss(affine, weight, inputs)


def test_feedback_crosses_the_chunks_of_a_long_lane():
    """Inputs come in pairs that are alike, so all that feedback gains comes from the lane before."""
    width = 8 * 300
    hessian = torch.block_diag(*[torch.tensor([[1.0, 0.99], [0.99, 1.0]])] * (width // 2))
    inputs = InputStatistics(energy=hessian.diagonal(), hessian=hessian, num_tokens=10**6)
    weight = randn(16, width)
    errors = trellis(weight, trellis_format(4), inputs).dequantize() - weight
    pair_sums = errors.view(16, -1, 2).sum(2).square()
    for part in pair_sums.split(1024, dim=1):  # 256 steps of each lane, and the rest
        assert part.mean() < 1.2 * typical_error(4)  # without feedback it would be twice that error


def test_without_a_hessian_energetic_inputs_get_the_smaller_errors():
    weight = randn(16, 1024)
    is_energetic = torch.arange(1024) // 8 % 4 == 0
    inputs = InputStatistics(energy=torch.where(is_energetic, 20.0, 1.0))
    errors = (trellis(weight, trellis_format(4), inputs).dequantize() - weight).square()
    assert errors[:, is_energetic].mean() < 0.6 * errors[:, ~is_energetic].mean()
