"""The block types, against the `gguf` package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from nybble_model.storage.gguf.blocks import BLOCK_TYPES, Blocks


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
