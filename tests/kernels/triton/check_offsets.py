"""Offsets beyond int32. The buffers are huge but almost untouched, so on a CPU they take little memory."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.backend import Experts, KVCache
from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, random_affine


def test_rows_of_activations_far_apart(device):
    backend = TritonBackend(device, dtype=torch.float16)
    layer = backend.load(random_affine(8, 64, 4, 32))
    x = randn(3, 64).to(device, torch.float16)
    spread = torch.empty_strided(x.shape, (2**30, 1), dtype=x.dtype, device=device).copy_(x)
    assert torch.equal(backend.linear(spread, layer), backend.linear(x, layer))


def test_the_last_row_of_a_huge_table(device):
    backend = TritonBackend(device, dtype=torch.float16)
    weight = random_affine(1, 640, 8, 640, zeros=False)
    layer, num_rows = backend.load(weight), 2**23
    row = layer.weight
    low = row.low.new_empty((row.num_tiles, num_rows, row.low.shape[2]))
    low[:, -1:] = row.low
    groups = row.groups.repeat(1, num_rows, 1)
    table = replace(layer, weight=replace(row, low=low, groups=groups, gains=row.gains.repeat(num_rows)))
    ids = torch.tensor([num_rows - 1], dtype=torch.int32, device=device)
    assert torch.equal(backend.embed(ids, table), backend.embed(ids * 0, layer))


@pytest.mark.parametrize("kind", ["packed", "dense"])
def test_the_last_expert_of_a_huge_stack(device, kind):
    backend = TritonBackend(device, dtype=torch.float16)
    weight = random_affine(16, 640, 8, 640, zeros=False)
    expert = backend.load_experts(weight if kind == "packed" else DenseWeight(weight.dequantize()), None, 1)
    layer, num_rows = expert.stacked, 2**23 if kind == "packed" else 2**22
    if kind == "packed":
        one, num_experts = layer.weight, num_rows // 16
        low = one.low.new_empty((one.num_tiles, num_rows, one.low.shape[2]))
        low[:, -16:] = one.low
        groups, gains = one.groups.repeat(1, num_experts, 1), one.gains.repeat(num_experts)
        stacked = replace(layer, weight=replace(one, low=low, groups=groups, gains=gains))
    else:
        stacked = replace(layer, values=layer.values.new_empty((num_rows, 640)))
        stacked.values[-16:] = layer.values
    experts = Experts(stacked=stacked, num_experts=num_rows // 16, shape=expert.shape)
    x = randn(1, 640).to(device, torch.float16)
    last, first = (torch.tensor([[index, 1.0]], device=device) for index in (experts.num_experts - 1, 0))
    assert torch.equal(backend.expert_linear(x, experts, last), backend.expert_linear(x, expert, first))


def test_the_last_page_of_a_huge_cache(device):
    backend = TritonBackend(device, dtype=torch.float16)
    last = 2**31 // (KV_BLOCK * 64) + 1
    pages = torch.empty((last + 2, 1, KV_BLOCK, 64), dtype=torch.float16, device=device)
    cache = KVCache(keys=pages[:-1], values=pages[1:], head_dim=64)  # overlapping, to halve the memory
    q, k, v = randn(3, 5, 64).to(device, torch.float16)
    far, near = (
        backend.attention(
            q, k, v, cache, make_batch([range(5)], [[block]], device=device), group=0, scale=0.1, window=None
        )
        for block in (last, 0)
    )
    assert torch.equal(far, near)
