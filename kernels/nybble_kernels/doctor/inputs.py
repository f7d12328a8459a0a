"""Seeded random inputs for the ops. Weights are made on the CPU."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import AffineWeight, CodebookWeight


def randn(*shape: int, seed: int = 0) -> Tensor:
    """Standard normal values."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def random_affine(
    num_outputs: int, num_inputs: int, bits: int, group_size: int, *, zeros: bool = True, seed: int = 0
) -> AffineWeight:
    """An affine weight with codes over the whole range, scales of both signs and fractional zeros."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(0, 2**bits, (num_outputs, num_inputs), generator=generator, dtype=torch.uint8)
    shape = (num_outputs, ceil_div(num_inputs, group_size))
    return AffineWeight(
        codes=pack_codes(codes, bits),
        scales=(torch.randn(shape, generator=generator) / 2**bits).half(),
        zeros=(torch.rand(shape, generator=generator) * (2**bits - 1)).half() if zeros else None,
        bits=bits,
        group_size=group_size,
        num_inputs=num_inputs,
    )


def random_codebook(
    num_outputs: int, num_inputs: int, bits: int, group_size: int, *, pairs: bool = False, seed: int = 0
) -> CodebookWeight:
    """A codebook weight with a Gaussian table. `bits` is the width of a code, which with `pairs` is two weights."""
    weights_per_code = 2 if pairs else 1
    generator = torch.Generator().manual_seed(seed)
    shape = (num_outputs, ceil_div(num_inputs, weights_per_code))
    return CodebookWeight(
        codes=pack_codes(torch.randint(0, 2**bits, shape, generator=generator, dtype=torch.uint8), bits),
        scales=(torch.randn(num_outputs, ceil_div(num_inputs, group_size), generator=generator) / 4).half(),
        table=randn(2**bits, weights_per_code, seed=bits),
        bits=bits,
        group_size=group_size,
        num_inputs=num_inputs,
    )


def random_transform(
    num_inputs: int, *, permute: bool = True, scale: bool = True, hadamard: int = 1, seed: int = 0
) -> InputTransform:
    """An input transform, which pads with zeros to whole Hadamard blocks."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(num_inputs, generator=generator) if permute else torch.arange(num_inputs)
    gather = torch.nn.functional.pad(order, (0, -num_inputs % hadamard), value=-1).int()
    return InputTransform(
        gather=gather if permute or len(gather) > num_inputs else None,
        scale=torch.rand(len(gather), generator=generator) + 0.5 if scale else None,
        hadamard=hadamard,
    )


def shuffled_tables(lengths: Sequence[int], seed: int = 0) -> tuple[list[list[int]], int]:
    """A block table for each sequence length, in scattered blocks, and the number of blocks."""
    counts = [ceil_div(length, KV_BLOCK) for length in lengths]
    blocks = random.Random(seed).sample(range(sum(counts)), sum(counts))
    return [[blocks.pop() for _ in range(count)] for count in counts], sum(counts)
