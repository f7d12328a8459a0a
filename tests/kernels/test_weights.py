"""A WeightFormat agrees with the weights that it describes."""

import pytest
import torch

from nybble_kernels.packing import WIDTHS
from nybble_kernels.weights import DenseWeight, WeightFormat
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
        part = weight.format.load(lambda name, *index: tensors[name][index], SHAPE, rows, columns)
        assert torch.equal(part.dequantize(), weight.dequantize()[rows, columns])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "lattice"}, "type is 'lattice'"),
        ({"bits": 7}, "bits is 7"),
        ({"group_size": 48}, "group_size is 48"),
        ({"group_size": 0}, "group_size is 0"),
        ({"weights_per_code": 2}, "weights_per_code is 2"),
        ({"type": "codebook", "has_zeros": True}, "no zero points"),
        ({"type": "codebook", "weights_per_code": 2}, "multiple of 64"),
    ],
)
def test_a_format_that_no_kernel_takes_cannot_be_made(settings, message):
    with pytest.raises(ValueError, match=message):
        WeightFormat(**{"bits": 4, "group_size": 32} | settings)
