"""GPTQ's kernel against its loop in torch. Run by test_kernels.py."""

import pytest
import torch

from nybble_kernels.triton.gptq import round_block
from nybble_quantize.methods import gptq
from tests.builders import randn


@pytest.mark.parametrize(("num_channels", "num_outputs", "bits"), [(64, 40, 4), (1, 1, 8), (37, 16, 2)])
def test_a_block_is_rounded_as_by_the_loop(device, guarded, num_channels, num_outputs, bits):
    factor = (torch.eye(99) + 0.1 * randn(99, 99)).triu().T.contiguous().T.to(device)  # by columns, as LAPACK leaves it
    upper = factor[3 : 3 + num_channels, 3 : 3 + num_channels]
    groups = guarded(torch.arange(num_channels) % 3)
    scales = guarded(randn(3, num_outputs, seed=1).sign() * 4 / 2**bits)
    zeros = guarded(2 ** (bits - 1) + randn(3, num_outputs, seed=2))

    results = []
    for function in (round_block, gptq.round_block):
        pending = guarded(randn(num_channels, num_outputs, seed=3))
        codes = guarded(torch.zeros(pending.shape, dtype=torch.uint8))
        function(pending, codes, upper, groups, scales, zeros, 2**bits - 1)
        results.append((codes, pending))
    (codes, errors), (expected_codes, expected_errors) = results
    assert torch.equal(codes, expected_codes)
    torch.testing.assert_close(errors, expected_errors, rtol=0, atol=1e-5)
