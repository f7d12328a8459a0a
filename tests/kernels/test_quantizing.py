"""The quantizer's CPU kernels on each instruction set, against its torch code."""

from functools import partial

import pytest
import torch

from nybble_kernels.cpu.quantizing import QuantizingKernels
from nybble_kernels.packing import WIDTHS
from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_quantize.calibration.rotation import transform_weights
from nybble_quantize.methods import grid

SHAPES = [(16, 48), (32, 71), (128, 384), (128, 20)]  # a group size and a width, which may end in a short group


def awkward_weights(width, seed):
    """Rows of very different sizes, and some that are zero, constant, of one sign or ruled by one outlier."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(40, width, generator=generator) * torch.logspace(-4, 2, 40)[:, None]
    weight[5], weight[6], weight[7], weight[8] = 0, 0.25, weight[30].abs(), -weight[30].abs()
    weight[9, 3] = 100
    importance = (3 * torch.randn(width, generator=generator)).exp()
    importance[:2] = 0
    return weight, importance


@pytest.fixture
def run_both(native, monkeypatch):
    def run_both(function):
        results = []
        for kernels in (QuantizingKernels(native), None):
            monkeypatch.setattr(grid, "kernels_for", lambda weight, kernels=kernels: kernels)
            results.append(function())
        return results

    return run_both


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("has_zeros", "signed_scales"), [(True, True), (False, True), (False, False)])
def test_the_search_finds_the_grid_that_torch_finds(run_both, bits, has_zeros, signed_scales):
    for group_size, width in SHAPES:
        weight, importance = awkward_weights(width, seed=bits)
        weight_format = WeightFormat(bits=bits, group_size=group_size, has_zeros=has_zeros)
        ours, reference = run_both(
            partial(grid.fit_grid, weight, weight_format, importance, portable_grid=not signed_scales)
        )
        assert ours.scales.isfinite().all() and ours.zeros.isfinite().all()
        assert signed_scales or (ours.scales > 0).all()
        # Sums in another order may break a near tie between two clips the other way, which costs next to nothing.
        assert torch.isclose(ours.scales, reference.scales, rtol=2e-3, atol=0).float().mean() > 0.9
        errors = [
            (each.nearest_weight(weight).dequantize() - weight).square() @ importance for each in (ours, reference)
        ]
        energy = weight.square() @ importance
        assert (errors[0] <= 1.02 * errors[1] + 1e-5 * energy).all()


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("group_size", "width"), SHAPES)
def test_rounding_and_packing_gives_torchs_bytes(run_both, bits, group_size, width):
    weight, importance = awkward_weights(width, seed=bits)
    for has_zeros in (True, False):
        weight_format = WeightFormat(bits=bits, group_size=group_size, has_zeros=has_zeros)
        levels = grid.fit_grid(weight, weight_format, importance, portable_grid=False)
        ours, reference = run_both(lambda levels=levels: levels.nearest_weight(1.1 * weight))  # some are clipped
        assert torch.equal(ours.codes, reference.codes)


@pytest.mark.parametrize(("hadamard", "width"), [(1, 7), (4, 20), (128, 384), (512, 512)])
def test_weights_are_scaled_and_rotated_as_by_torch(native, hadamard, width):
    weight, scale = torch.randn(5, width), torch.rand(width) + 0.5
    kernels = QuantizingKernels(native)
    for factors, transform in ((1 / scale, {"scale": scale}), (None, {})):
        expected = transform_weights(weight, InputTransform(hadamard=hadamard, **transform))
        torch.testing.assert_close(kernels.scale_and_rotate(weight, factors, hadamard), expected)


def test_the_result_does_not_depend_on_the_threads(monkeypatch):
    weight, weight_format = torch.randn(1024, 1024), WeightFormat(bits=4, group_size=64, has_zeros=True)
    results = []
    for num_threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda num_threads=num_threads: num_threads)
        levels = grid.fit_grid(weight, weight_format, torch.ones(1024), portable_grid=False)
        results.append(levels.nearest_weight(weight).dequantize())
    assert torch.equal(*results)
