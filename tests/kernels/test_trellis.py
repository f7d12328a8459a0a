"""The trellis weight type."""

import pytest
import torch

from nybble_kernels.doctor.inputs import random_trellis, random_weight
from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weight_parts import read_part
from nybble_kernels.weights import stack_rows


@pytest.mark.parametrize("bits", CODES)
def test_the_tables_keep_within_the_range_that_kernels_rely_on(bits):
    code = CODES[bits]
    assert len(code.first) == len(code.second) == 16
    assert min(code.first + code.second) >= 0
    assert max(code.first) + max(code.second) < 2**code.value_bits <= 128


@pytest.mark.parametrize("bits", CODES)
@pytest.mark.parametrize("group_size", [128, 384, 1024])
def test_any_cut_of_the_columns_decodes_as_in_the_whole(bits, group_size):
    weight = random_trellis(6, 7 * 128 + 45, bits, group_size)
    whole = weight.dequantize()

    def read(name, rows, columns):
        return weight.tensors()[name][rows, columns]

    for columns in (slice(0, 128), slice(128, 384), slice(256, 896), slice(384, None)):
        top = read_part(weight.format, read, weight.shape, slice(0, 2), columns)
        bottom = read_part(weight.format, read, weight.shape, slice(2, 6), columns)
        part = stack_rows([top, bottom]).to(torch.device("cpu"))
        assert torch.equal(part.dequantize(), whole[:, columns])
        assert torch.equal(part.rows(torch.tensor([5, 1])).dequantize(), whole[[5, 1], columns])
        assert part.nbytes == sum(tensor.nbytes for tensor in part.tensors().values())


@pytest.mark.parametrize("bits", CODES)
def test_a_random_weight_keeps_the_size_of_its_inputs(bits):
    weight_format = WeightFormat(type="trellis", bits=bits, group_size=256)
    weight = random_weight(weight_format, (64, 576), torch.device("cpu"))
    assert weight.format == weight_format and weight.nbytes == 64 * (72 * bits + 3 * 2)
    assert 0.6 < weight.dequantize().square().sum(1).mean() < 1.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 8, "group_size": 128}, "bits is 8"),
        ({"bits": 4, "group_size": 64}, "multiple of 128"),
        ({"bits": 4, "group_size": 128, "has_zeros": True}, "no zero points"),
    ],
)
def test_a_format_that_no_kernel_takes_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        WeightFormat(type="trellis", **settings)
