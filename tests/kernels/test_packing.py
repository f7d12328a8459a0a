import pytest
import torch

from nybble_kernels.packing import WIDTHS, pack_codes, unpack_codes
from nybble_kernels.weights import AffineWeight, stack_rows
from tests.builders import random_affine


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("num_codes", [1, 31, 32, 100])
def test_a_row_is_one_little_endian_bit_stream(bits, num_codes):
    codes = torch.randint(0, 2**bits, (3, num_codes), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    packed = pack_codes(codes, bits)
    for row, stream in zip(codes.tolist(), packed.tolist(), strict=True):
        assert int.from_bytes(bytes(stream), "little") == sum(code << k * bits for k, code in enumerate(row))
    assert torch.equal(unpack_codes(packed, bits, num_codes), codes)


def test_a_short_last_group_has_its_own_scale_and_an_absent_zero_is_mid_range():
    weight = AffineWeight(
        codes=pack_codes(torch.full((1, 40), 11, dtype=torch.uint8), 4),
        scales=torch.tensor([[1.0, -0.5]]).half(),
        zeros=None,
        bits=4,
        group_size=32,
        num_inputs=40,
    )
    assert weight.dequantize().tolist() == [[3.0] * 32 + [-1.5] * 8]


def test_stacking_joins_rows():
    parts = [random_affine(n, 96, 3, 64, seed=n) for n in (5, 2)]
    assert torch.equal(stack_rows(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


def test_tensors_of_the_wrong_shape_make_no_weight():
    good = random_affine(4, 64, 4, 32)
    with pytest.raises(ValueError, match="scales"):
        AffineWeight(codes=good.codes, scales=good.scales[:, :1], zeros=None, bits=4, group_size=32, num_inputs=64)
