"""The block types, against the `gguf` package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from nybble_model.formats.gguf import to_weight
from nybble_model.storage.gguf.blocks import BLOCK_TYPES, Blocks
from tests.builders import relative_error


def random_rows(block_type, scale=0.01, shape=(5, 512)):
    """Random bytes, but for scales of about that size."""
    generator = np.random.default_rng(0)
    num_blocks = shape[0] * shape[1] // block_type.block_size
    blocks = generator.integers(0, 256, (num_blocks, block_type.nbytes), dtype=np.uint8)
    if block_type.has_exponent:
        blocks[:, 0] = 128 + round(np.log2(scale)) + generator.integers(-2, 3, num_blocks)
    else:
        for start in {block_type.d_at, block_type.dmin_at} - {None}:
            blocks[:, start : start + 2] = generator.normal(0, scale, (num_blocks, 1)).astype("<f2").view(np.uint8)
    return torch.from_numpy(blocks).view(shape[0], -1)


def decoded(name, data):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_unpack_to_the_packages_values_and_pack_to_the_same_bytes(name):
    block_type = BLOCK_TYPES[name]
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] == (block_type.block_size, block_type.nbytes)
    data = random_rows(block_type)
    blocks = Blocks.unpack(block_type, data)
    assert torch.equal(blocks.dequantize(), decoded(name, data))
    assert torch.equal(blocks.pack(), data)


# The most bits that a weight of each type may take in memory.
MOST_BITS = {"Q4_K": 5, "Q5_K": 6, "Q6_K": 7, "Q3_K": 4, "Q2_K": 4, "IQ4_XS": 4.5, "MXFP4": 4.5}


@pytest.mark.parametrize("scale", [0.01, 1e-5])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_weight_keeps_the_codes_and_the_values_in_few_bits(name, scale):
    block_type = BLOCK_TYPES[name]
    data = random_rows(block_type, scale)
    blocks = Blocks.unpack(block_type, data)
    weight = to_weight(blocks)
    assert torch.equal(weight.unpack(), blocks.codes)
    assert 8 * weight.nbytes / blocks.codes.numel() <= MOST_BITS.get(name, block_type.bits_per_weight)
    assert relative_error(weight.dequantize(), decoded(name, data)) <= (1e-3 if name in ("Q4_1", "Q5_1") else 0)


@pytest.mark.parametrize("scale", [0.0, 1e-7])
def test_a_block_with_a_minimum_and_no_scale_keeps_its_values(scale):
    data = random_rows(BLOCK_TYPES["Q4_1"], scale=1.0)
    data[:, :2] = torch.tensor([scale], dtype=torch.float16).view(torch.uint8)
    data[0, :4] = 0
    weight = to_weight(Blocks.unpack(BLOCK_TYPES["Q4_1"], data))
    assert torch.allclose(weight.dequantize()[:, :32], decoded("Q4_1", data)[:, :32], rtol=1e-3, atol=0)
