"""Seeded random inputs for the ops."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import BLOCK, ceil_div, pack_codes
from nybble_kernels.transform import InputTransform
from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS, WeightFormat
from nybble_kernels.weights import AffineWeight, CodebookWeight, TrellisWeight, Weight, build_weight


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


def random_trellis(
    num_outputs: int, num_inputs: int, bits: int, group_size: int, *, history: bool = False, seed: int = 0
) -> TrellisWeight:
    """A trellis weight with scales of both signs. With `history` it is as if cut from the middle of a matrix."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(0, 2**bits, (num_outputs, BLOCK + num_inputs), generator=generator, dtype=torch.uint8)
    scales = torch.randn(num_outputs, ceil_div(num_inputs, group_size), generator=generator)
    return TrellisWeight(
        codes=pack_codes(codes[:, BLOCK:], bits),
        scales=(scales / CODES[bits].center).half(),
        history=pack_codes(codes[:, :BLOCK], bits) if history else None,
        bits=bits,
        group_size=group_size,
        num_inputs=num_inputs,
    )


def random_weight(weight_format: WeightFormat, shape: tuple[int, int], device: torch.device, seed: int = 0) -> Weight:
    """A packed weight that is made on the device, where even a large one takes milliseconds.

    Its outputs are about as large as its inputs, so that a model of such weights stays within fp16.
    """
    assert weight_format.type != "dense"
    generator = torch.Generator(device).manual_seed(seed)
    specs = weight_format.tensor_specs(shape)
    num_levels = 2**weight_format.bits

    def uniform(name: str, low: float, high: float) -> Tensor:
        values = torch.empty(specs[name].shape, dtype=torch.float32, device=device)
        return values.uniform_(low, high, generator=generator)

    codes = torch.empty(specs["codes"].shape, dtype=torch.uint8, device=device)
    tensors = {"codes": codes.random_(0, 256, generator=generator)}
    if "table" in specs:
        tensors["table"] = uniform("table", -num_levels / 2, num_levels / 2)
    if "zeros" in specs:
        tensors["zeros"] = uniform("zeros", 0.4 * num_levels, 0.6 * num_levels).round().half()
    # Levels and scales are uniform, so a weight's mean square is (num_levels ** 2 / 12) * (largest_scale ** 2 / 3).
    largest_scale = 6 / (num_levels * shape[1] ** 0.5)
    if weight_format.type == "trellis":  # the root mean square of its values is about 0.4 of their centre
        largest_scale = 3**0.5 / (0.4 * CODES[weight_format.bits].center * shape[1] ** 0.5)
    if weight_format.has_superblocks:  # the multipliers take the whole range of a byte
        tensors["multipliers"] = uniform("multipliers", -128, 127).round().to(torch.int8)
        largest_scale *= 3**0.5 / 128
    tensors["scales"] = uniform("scales", -largest_scale, largest_scale).half()
    if "min_scales" in specs:  # minimums that roughly centre each group, as real ones do
        tensors["min_scales"] = (tensors["scales"] * uniform("min_scales", 0.45, 0.55) * num_levels).half()
        tensors["min_multipliers"] = (tensors["multipliers"] * uniform("min_multipliers", 0.8, 1)).to(torch.int8)
    return build_weight(weight_format, tensors, shape[1])


def random_superblocks(num_outputs: int, num_inputs: int, name: str, *, seed: int = 0) -> Weight:
    """A superblock weight in the format of one of GGUF's block types, such as Q4_K."""
    return random_weight(SUPERBLOCK_FORMATS[name], (num_outputs, num_inputs), torch.device("cpu"), seed)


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
