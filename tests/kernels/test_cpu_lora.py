"""The CPU's kernel for LoRA adapters."""

import random

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.fusion import merge
from nybble_kernels.cpu.lora import split_lora
from nybble_kernels.doctor.lora_cases import write_random
from nybble_kernels.lora import NO_ADAPTER, LoraShape
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.reference.backend import ReferenceBackend
from tests.builders import make_batch, randn, random_affine, relative_error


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


@pytest.mark.parametrize("int8_activations", [False, True])
def test_adapters_add_no_job_to_a_captured_step_and_fusing_changes_no_bit(int8_activations):
    ops = CpuBackend(num_threads=2, int8_activations=int8_activations)
    table, layer = ops.load(random_affine(9, 200, 4, 32)), ops.load(random_affine(600, 200, 4, 32, seed=1))
    lora = ops.new_lora(LoraShape(2, 16, 200, (300, 300)), beside_packed=True)
    slots = torch.tensor([2, 0, 1, 2, 2, 2, 0, 2, 1], dtype=torch.int32)

    def forward(batch):
        x = ops.embed(batch.token_ids, table)
        gate, up = ops.add_lora(x, ops.linear(x, layer).split(300, dim=1), lora, slots).split(300, dim=1)
        return ops.activate(gate, "silu", up)

    batch = make_batch([range(9)], [[0]], list(range(9)))
    fused = fuse(split_lora(ops.record(forward, batch)), merge)
    assert [type(op).__name__ for op in fused.ops] == ["Embed", "LinearsWithLora", "RowChain"]
    run = ops.capture(forward, batch)
    for slot, ranks in [(1, (2, 0)), (2, (5, 16)), (1, (16, 16))]:  # after the capture
        write_random(lora, slot, ranks, seed=slot)
        assert torch.equal(run(batch.size), forward(batch))
