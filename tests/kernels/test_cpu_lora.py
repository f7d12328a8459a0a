"""The CPU's kernel for LoRA adapters."""

import random

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor.lora_cases import write_random
from nybble_kernels.lora import NO_ADAPTER, LoraShape
from nybble_kernels.reference.backend import ReferenceBackend
from tests.builders import randn, relative_error


@pytest.mark.parametrize("is_packed", [False, True], ids=["float32", "int8"])
def test_any_mix_matches_the_reference_and_each_token_alone(native, is_packed):
    rng = random.Random(is_packed)
    ops, reference = CpuBackend(num_threads=2, native=native), ReferenceBackend(int8_activations=True)
    for _ in range(6):
        widths = tuple(rng.choice([1, 7, 64, 100, 333]) for _ in range(rng.randint(1, 4)))
        shape = LoraShape(3, rng.choice([1, 16, 21]), rng.choice([5, 64, 203]), widths)
        ours, theirs = (backend.new_lora(shape, beside_packed=is_packed) for backend in (ops, reference))
        for seed, slot in enumerate([1, 2, 3, 2]):  # one is overwritten, perhaps by lower ranks
            ranks = [rng.randint(0, shape.max_rank) for _ in widths]
            for lora in (ours, theirs):
                write_random(lora, slot, ranks, seed)
        slots = torch.tensor(rng.choices(range(4), k=rng.choice([1, 5, 29])), dtype=torch.int32)
        x, y = randn(len(slots), shape.num_inputs), randn(len(slots), sum(widths), seed=1)

        out = ops.add_lora(x, y.split(widths, dim=1), ours, slots)
        assert relative_error(out, reference.add_lora(x, y.split(widths, dim=1), theirs, slots)) < 1e-5
        assert torch.equal(out[slots == NO_ADAPTER], y[slots == NO_ADAPTER])
        for token in range(len(slots)):
            own = slice(token, token + 1)
            assert torch.equal(ops.add_lora(x[own], y[own].split(widths, dim=1), ours, slots[own]), out[own])


@pytest.mark.parametrize(("is_packed", "limit"), [(False, 1e-5), (True, 0.08)])
def test_factors_of_any_size_keep_their_product(is_packed, limit):
    ops = CpuBackend(num_threads=1)
    sizes = torch.logspace(-12, 12, 16)
    a, b, x = randn(16, 200) * sizes[:, None], randn(90, 16, seed=1) / sizes, randn(4, 200, seed=2)
    b[:, 3] = 0  # as before training
    lora = ops.new_lora(LoraShape(1, 16, 200, (90,)), beside_packed=is_packed)
    lora.write(1, [lora.pack(a, b)])
    out = ops.add_lora(x, [torch.zeros(4, 90)], lora, torch.ones(4, dtype=torch.int32))
    assert relative_error(out, x @ a.T @ b.T) < limit
