"""LoRA adapters on the Triton back end. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.doctor.lora_cases import write_random
from nybble_kernels.lora import NO_ADAPTER, LoraShape
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.triton.tiles import STEP_SIZES, Plan, Tiling
from tests.builders import make_batch, randn, random_affine, random_transform


@pytest.mark.parametrize("is_float32", [False, True], ids=["narrow", "float32"])
def test_a_mixed_batch_matches_the_reference_and_a_token_alone(backend, guarded, dtype, device, is_float32):
    shape = LoraShape(num_slots=2, max_rank=20, num_inputs=530, widths=(70, 5, 24))
    reference = ReferenceBackend(device)
    ours, theirs = (ops.new_lora(shape, beside_packed=False) for ops in (backend, reference))
    for lora in (ours, theirs):
        for seed, (slot, ranks) in enumerate([(1, (20, 20, 20)), (1, (3, 0, 16)), (2, (0, 20, 1))]):
            write_random(lora, slot, ranks, seed)
    slots = torch.tensor([1, 0, 2, 1] * 4 + [2, 2], dtype=torch.int32, device=device)
    x = guarded(randn(18, 530).to(dtype), margin=3)
    y = randn(18, 99, seed=1).to(torch.float32 if is_float32 else dtype)
    ys = [*guarded(y[:, :75], margin=2).split([70, 5], dim=1), guarded(y[:, 75:])]  # of two matmuls

    out = backend.add_lora(x, ys, ours, slots)
    assert out.dtype == y.dtype
    assert scaled_error(out, reference.add_lora(x, [each.float() for each in ys], theirs, slots)) < tolerance(dtype)
    assert torch.equal(out[slots == NO_ADAPTER], y.to(device)[slots == NO_ADAPTER])
    assert torch.equal(backend.add_lora(x[17:], [each[17:] for each in ys], ours, slots[17:]), out[17:])


def test_a_captured_step_keeps_its_fusions_and_follows_slots_that_are_rewritten(device):
    ops = TritonBackend(device, dtype=torch.float16)
    table, weight = ops.load(random_affine(8, 256, 4, 128)), torch.ones(256, device=device)
    in_splits = Tiling((Plan("16x128", 2),) * len(STEP_SIZES))
    layer = replace(ops.load(random_affine(48, 256, 4, 128, seed=1)), tiling=in_splits)
    transform = random_transform(256, permute=False, hadamard=64).to(ops.device)
    lora = ops.new_lora(LoraShape(1, 16, 256, (24, 24)), beside_packed=True)
    slots = torch.zeros(2, dtype=torch.int32, device=device)

    def forward(batch, has_lora=True):
        x = ops.prepare(ops.norm(ops.embed(batch.token_ids, table), weight, None, eps=1e-5, center=False), transform)
        gate, up = ops.linear(x, layer).split(24, dim=1)
        if has_lora:
            gate, up = ops.add_lora(x, [gate, up], lora, slots).split(24, dim=1)
        return ops.activate(gate, "silu", up)

    batch = make_batch([range(1), range(1)], [[0], [1]], [3, 5], device)
    names = [type(op).__name__ for op in fuse_for_gpu(ops.record(forward, batch)).ops]
    assert names == ["Embed", "ThenPrepare", "AfterLinears", "Activate"]
    plain = ops.replay(fuse_for_gpu(ops.record(lambda batch: forward(batch, has_lora=False), batch)), batch)
    run = ops.capture(forward, make_batch([range(1), range(1)], [[0], [1]], [3, 5], device))
    addresses = [tensor.data_ptr() for tensor in (lora.a, lora.b, lora.scales, lora.ranks)]
    slots[1] = 1
    for rank in (2, 16):
        write_random(lora, 1, (rank, rank), seed=rank)
        out = run(batch.size)
        assert torch.equal(out, forward(batch)) and torch.equal(out[0], plain[0]) and not torch.equal(out[1], plain[1])
    assert addresses == [tensor.data_ptr() for tensor in (lora.a, lora.b, lora.scales, lora.ranks)]
