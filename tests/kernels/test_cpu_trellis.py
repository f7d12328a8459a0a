"""Native products and look-ups of trellis weights, on each instruction set."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor.inputs import random_trellis
from nybble_kernels.packing import pack_codes
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.trellis import CODES, LANES
from tests.builders import randn, relative_error

ROUNDING = 5e-5  # fp32 sums in another order

pytestmark = pytest.mark.parametrize("bits", CODES)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("history", [False, True])
def test_a_product_matches_and_ignores_the_batch(native, bits, history, int8):
    ours = CpuBackend(num_threads=3, native=native, int8_activations=int8)
    reference = ReferenceBackend(int8_activations=int8)
    # The longest rows are read in several passes, which in fp32 also start within groups.
    for n, k, group_size in [(3, 9, 128), (70, 330, 128), (18, 290, 512), (5, 4500, 384)]:
        weight, bias = random_trellis(n, k, bits, group_size, history=history, seed=k), randn(n)
        layer, x = ours.load(weight, bias), randn(25, k, seed=n)
        together = ours.linear(x, layer)
        assert relative_error(together, reference.linear(x, reference.load(weight, bias))) < ROUNDING, k
        for count in (1, 2, 3, 7):
            assert torch.equal(ours.linear(x[-count:], layer), together[-count:]), (k, count)


@pytest.mark.parametrize("history", [False, True])
def test_embedding_rows_are_exact_and_the_weight_stays_packed(native, bits, history):
    ours = CpuBackend(num_threads=1, native=native)
    weight = random_trellis(64, 300, bits, 128, history=history)
    table, ids = ours.load(weight), torch.tensor([0, 63, 17, 17], dtype=torch.int32)
    assert torch.equal(ours.embed(ids, table), weight.dequantize()[ids])
    assert table.nbytes == weight.nbytes


def test_the_largest_values_and_inputs_overflow_no_integer_sum(native, bits):
    # Of the lanes that repeat every four steps, the two with the lowest and the highest sums.
    cycles = torch.randint(2**bits, (4096, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    symbols = cycles.repeat_interleave(LANES, dim=1).repeat(1, 4)
    order = CODES[bits].decode(symbols).sum(1).argsort()
    weight = replace(random_trellis(2, 128, bits, 128), codes=pack_codes(symbols[order[[0, -1]]], bits))
    ours, x = CpuBackend(num_threads=1, native=native), torch.tensor([[1.0], [-1.0]]).repeat(1, 128)
    for rows in (x, x[:1], x[1:]):
        assert relative_error(ours.linear(rows, ours.load(weight)), rows @ weight.dequantize().T) < ROUNDING
