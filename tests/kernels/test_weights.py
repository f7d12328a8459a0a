"""A WeightFormat agrees with the weights that it describes."""

import pytest
import torch

from nybble_kernels.doctor.inputs import random_superblocks
from nybble_kernels.packing import WIDTHS
from nybble_kernels.weight_format import SUPERBLOCK_FORMATS, WeightFormat
from nybble_kernels.weight_parts import read_part
from nybble_kernels.weights import DenseWeight, stack_rows
from tests.builders import randn, random_affine, random_codebook

SHAPE = 7, 200
WEIGHTS = [
    *(random_affine(*SHAPE, bits, 64, zeros=bits < 5) for bits in WIDTHS),
    random_codebook(*SHAPE, 4, 32),
    random_codebook(*SHAPE, 6, 64, pairs=True),
    DenseWeight(randn(*SHAPE)),
    DenseWeight(randn(*SHAPE).bfloat16()),
]


@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_format_gives_the_size_of_its_tensors_and_loads_any_part_of_them(weight):
    tensors = weight.tensors()
    assert weight.format.nbytes(SHAPE) == sum(tensor.nbytes for tensor in tensors.values())
    for rows, columns in [(slice(2, 5), slice(64, 128)), (slice(None), slice(128, None)), (slice(1), slice(None))]:
        part = read_part(weight.format, lambda name, *index: tensors[name][index], SHAPE, rows, columns)
        assert torch.equal(part.dequantize(), weight.dequantize()[rows, columns])


@pytest.mark.parametrize(("group_size", "step"), [(16, 32), (48, 96)])
@pytest.mark.parametrize("bits", WIDTHS)
def test_groups_that_split_blocks_are_cut_where_a_block_ends_too(bits, group_size, step):
    weight = random_affine(*SHAPE, bits, group_size)
    tensors = weight.tensors()
    assert weight.format.column_step == step
    for columns in (slice(step), slice(step, 2 * step), slice(step, None), slice(step, step + 48)):
        part = read_part(weight.format, lambda name, *index: tensors[name][index], SHAPE, columns=columns)
        assert torch.equal(part.dequantize(), weight.dequantize()[:, columns])


@pytest.mark.parametrize("name", SUPERBLOCK_FORMATS)
def test_superblocks_are_cut_where_one_ends(name):
    weight = random_superblocks(7, 768, name)
    tensors = weight.tensors()
    assert weight.format.column_step == 256
    assert weight.format.nbytes(weight.shape) == sum(tensor.nbytes for tensor in tensors.values())
    for columns in (slice(256), slice(256, 512), slice(256, None)):
        halves = [
            read_part(weight.format, lambda name, *index: tensors[name][index], weight.shape, rows, columns)
            for rows in (slice(3), slice(3, None))
        ]
        assert torch.equal(stack_rows(halves).dequantize(), weight.dequantize()[:, columns])
    with pytest.raises(ValueError, match="128, not a multiple of 256"):
        read_part(weight.format, lambda name, *index: tensors[name][index], weight.shape, columns=slice(128))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "lattice"}, "type is 'lattice'"),
        ({"type": "superblock"}, "none of Q2_K"),
        ({"bits": 7}, "bits is 7"),
        ({"group_size": 24}, "group_size is 24, not a positive multiple of 16"),
        ({"group_size": 0}, "group_size is 0"),
        ({"weights_per_code": 2}, "weights_per_code is 2"),
        ({"type": "codebook", "has_zeros": True}, "no zero points"),
        ({"type": "codebook", "weights_per_code": 2}, "multiple of 64"),
    ],
)
def test_a_format_that_no_kernel_takes_cannot_be_made(settings, message):
    with pytest.raises(ValueError, match=message):
        WeightFormat(**{"bits": 4, "group_size": 32} | settings)
