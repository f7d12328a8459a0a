"""Weights with two levels of scales, on each instruction set of the native back end."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor.inputs import random_superblocks
from nybble_kernels.packing import pack_codes
from nybble_kernels.reference.backend import ReferenceBackend, round_to_int8
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS
from tests.builders import randn, random_affine, relative_error

ROUNDING = 5e-5  # fp32 sums in another order
each_format = pytest.mark.parametrize("name", SUPERBLOCK_FORMATS)


def backends(native, int8=True):
    return CpuBackend(num_threads=2, native=native, int8_activations=int8), ReferenceBackend(int8_activations=int8)


def product(ops, x, weight, bias=None):
    return ops.linear(x, ops.load(weight, bias))


@each_format
@pytest.mark.parametrize("int8", [True, False])
def test_a_product_matches_and_ignores_the_batch(native, name, int8):
    ours, reference = backends(native, int8)
    weight, x, bias = random_superblocks(37, 1280, name), randn(51, 1280), randn(37)  # a prompt takes K in two passes
    layer = ours.load(weight, bias)
    together = ours.linear(x, layer)
    assert relative_error(together, product(reference, x, weight, bias)) < ROUNDING
    for count in (1, 2, 3, 5, 10):
        assert torch.equal(ours.linear(x[-count:], layer), together[-count:]), count


@each_format
def test_a_loaded_weight_keeps_its_size_and_gives_exact_embeddings(native, name):
    ours, _ = backends(native)
    weight, ids = random_superblocks(64, 512, name), torch.tensor([0, 63, 17], dtype=torch.int32)
    layer = ours.load(weight)
    assert layer.nbytes == weight.nbytes
    assert torch.equal(ours.embed(ids, layer), weight.dequantize()[ids])


@each_format
def test_extreme_codes_multipliers_and_inputs_overflow_no_integer_sum(native, name):
    ours, reference = backends(native)
    weight = random_superblocks(4, 256, name)
    codes = torch.tensor([2**weight.bits - 1, 0], dtype=torch.uint8).repeat(2)[:, None].expand(4, 256)
    multipliers = torch.tensor([127, 127, -128, -128], dtype=torch.int8)[:, None].expand_as(weight.multipliers)
    weight = replace(weight, codes=pack_codes(codes, weight.bits), multipliers=multipliers)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert relative_error(product(ours, x, weight), product(reference, x, weight)) < ROUNDING


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K"])
def test_a_scale_of_zero_or_a_tiny_one_leaves_the_minimums(native, name):
    ours, reference = backends(native)
    weight, x = random_superblocks(3, 256, name), randn(51, 256)
    weight = replace(weight, scales=torch.tensor([[0.0], [-0.0], [2**-24]]).half())
    for tokens in (x, x[:1]):
        assert relative_error(product(ours, tokens, weight), product(reference, tokens, weight)) < ROUNDING
    assert torch.equal(ours.embed(torch.arange(3, dtype=torch.int32), ours.load(weight)), weight.dequantize())


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("num_tokens", [1, 64])
def test_tiny_scales_and_inputs_lose_no_block(native, name, num_tokens):
    """The product of such a scale and an input's step is far below fp16's least number."""
    ours, _ = backends(native)
    weight = random_affine(16, 256, 8, 32, zeros=False) if name == "Q8_0" else random_superblocks(16, 256, name)
    tiny = (1e-5 * randn(*weight.scales.shape)).half()
    weight = replace(weight, scales=tiny)
    if name == "Q4_K":
        weight = replace(weight, min_scales=7 * tiny)
    x = 1e-3 * randn(num_tokens, 256)
    assert relative_error(product(ours, x, weight), round_to_int8(x) @ weight.dequantize().T) < ROUNDING


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_token_only(native, name, poison):
    ours, _ = backends(native)
    x = randn(3, 256)
    x[0], x[1, 5] = 0, poison
    y = product(ours, x, random_superblocks(8, 256, name))
    assert y[0].eq(0).all() and not y[1].isfinite().any() and y[2].isfinite().all()
