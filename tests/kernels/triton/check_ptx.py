"""The inline assembly against its portable twin. Without a GPU, ptx_model.py executes it. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl

from nybble_kernels.doctor.inputs import random_trellis
from nybble_kernels.packing import WIDTHS
from nybble_kernels.trellis import CODES
from nybble_kernels.triton import ptx
from nybble_kernels.triton.numerics import INTERPRETED
from tests.builders import random_affine, random_codebook
from tests.kernels.triton.ptx_model import Machine

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="on a GPU, the other checks run the assembly itself")


@pytest.fixture
def check_twins(backend, dtype, monkeypatch):
    def check(layer):
        identity = torch.eye(layer.weight.num_inputs, dtype=dtype)  # so that each result is one decoded weight
        twin = backend.linear(identity, layer, float32=True)
        machine = Machine()
        monkeypatch.setattr(ptx, "ENABLED", tl.constexpr(True))
        monkeypatch.setattr(tl, "inline_asm_elementwise", machine.inline_asm_elementwise)
        assert torch.equal(backend.linear(identity, layer, float32=True), twin)
        assert machine.opcodes

    return check


@pytest.mark.parametrize("zeros", [True, False], ids=["zeros", "symmetric"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_affine_weights(backend, check_twins, bits, zeros):
    check_twins(backend.load(random_affine(128, 128, bits, 64, zeros=zeros)))


@pytest.mark.parametrize("pairs", [False, True], ids=["singles", "pairs"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_codebooks(backend, check_twins, bits, pairs):
    check_twins(backend.load(random_codebook(128, 128, bits, 64, pairs=pairs)))


@pytest.mark.parametrize("bits", CODES)
def test_trellis_weights(backend, check_twins, bits):
    check_twins(backend.load(random_trellis(128, 128, bits, 128, history=True)))


def test_every_word_of_4_bit_codes(backend, check_twins):
    layer = backend.load(random_affine(2048, 128, 4, 64))
    words = torch.randperm(2**16, generator=torch.Generator().manual_seed(0)).to(torch.int16)
    check_twins(replace(layer, weight=replace(layer.weight, low=words.view(layer.weight.low.shape))))
