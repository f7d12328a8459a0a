"""Rounding to GGUF's block types, with the `gguf` package as the judge of what a file would hold."""

import gguf
import pytest
import torch

from nybble_model.export.gguf.matrices import WRITTEN_TYPES, block_type_of, to_blocks
from nybble_model.formats.gguf import weight_format
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.methods.blocks import round_blocks
from nybble_quantize.methods.gptq import gptq
from nybble_quantize.torch_modules.codes import recover_codes
from tests.quantize import second_device

K = 512
ALIKE = InputStatistics(energy=torch.ones(K))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def statistics(x):
    sums = StatisticsAccumulator(K, x.device)
    sums.add(x)
    return sums.finish()


@pytest.fixture(scope="module")
def correlated():
    return statistics(randn(2048, 48, seed=1) @ randn(48, K, seed=2) + 2 * randn(2048, K, seed=3))


def rounded(weight, name, inputs=ALIKE):
    return round_blocks(weight, weight_format(WRITTEN_TYPES[name]), inputs)


@pytest.mark.parametrize("name", WRITTEN_TYPES)
def test_the_file_holds_what_the_solver_chose_whatever_the_weights(name, correlated):
    weight = 0.02 * randn(8, K)
    weight[0] = 0
    weight[1] *= 1e-6  # its scales are subnormal in fp16
    weight[2] = weight[2].abs() + 1
    weight[3] = -1.5
    weight[4, 7] = 1900
    weight[5, :32] = 0
    for inputs in (ALIKE, correlated):
        result = rounded(weight, name, inputs)
        block_type = block_type_of(result, K)
        assert block_type.name == name
        data = to_blocks(result, block_type).pack().numpy()
        decoded = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[name]))
        if name in ("Q4_1", "Q5_1"):  # a zero point here, and a minimum there
            assert ((decoded - result.dequantize()).abs() <= 2**-11 * weight.abs().amax(1, True) * 1.2 + 2**-24).all()
        else:
            assert torch.equal(decoded, result.dequantize())
        assert not decoded[0].abs().max() > 1e-6
        assert ((decoded - weight)[2:].norm(dim=1) < 1.7 / 2**block_type.bits * weight[2:].norm(dim=1)).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_beats_the_gguf_packages_rounding(name):
    weight, ggml_type = randn(32, K), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), ggml_type), ggml_type))
    assert (rounded(weight, name).dequantize() - weight).square().sum() < 0.92 * (theirs - weight).square().sum()


def test_feedback_gains_and_more_so_with_the_search_inside_it(correlated):
    weight = randn(64, K)

    def loss(result):
        return correlated.output_energy(result.dequantize() - weight).sum()

    for name in ("Q2_K", "IQ4_XS", "Q6_K"):
        assert loss(rounded(weight, name, correlated)) < 0.5 * loss(rounded(weight, name))
    searched_before = gptq(weight, weight_format(WRITTEN_TYPES["Q4_1"]), correlated)
    assert loss(rounded(weight, "Q4_1", correlated)) < 0.95 * loss(searched_before)


@pytest.mark.parametrize("name", ["Q2_K", "Q6_K", "IQ4_XS"])
def test_a_torch_layer_finds_the_codes_again_from_their_values(name):
    result = rounded(randn(4, K), name)
    assert torch.equal(recover_codes(result.dequantize(), result), result.codes)


@pytest.mark.parametrize("name", ["Q5_1", "Q4_K", "IQ4_XS"])
def test_it_stays_on_the_device_of_the_weights(name):
    weight, x = randn(4, K), randn(64, K, seed=1)
    expected = rounded(weight, name, statistics(x)).dequantize()
    with second_device.SecondDevice():
        result = rounded(weight.to(second_device.DEVICE), name, statistics(x.to(second_device.DEVICE)))
        assert all(map(second_device.is_there, result.tensors().values()))
    assert torch.equal(result.dequantize(), expected)
