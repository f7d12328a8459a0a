"""The fused kernels, and the rules that choose them. Run by test_kernels.py."""

import random
from dataclasses import replace
from typing import get_args

import pytest
import torch

from nybble_kernels.backend import Activation
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.triton.fusion import merge
from tests.builders import make_batch, randn, random_transform, relative_error
from tests.kernels.oplist.passes import WIDTH, describe, random_pass


def with_hidden(hidden):
    return replace(make_batch([range(len(hidden))], [[0]], device=hidden.device), hidden=hidden)


def check(backend, forward, hidden):
    """Compares the fused pass with its ops one by one, and returns the names of what it was fused into."""
    batch = with_hidden(hidden)
    op_list = fuse(backend.record(forward, batch), merge)
    fused, unfused = backend.replay(op_list, batch), forward(batch)
    if backend.is_emulated:
        assert torch.equal(fused, unfused)
    else:  # the compiler may order a fused kernel's sums differently
        assert relative_error(fused, unfused) < 32 * torch.finfo(backend.dtype).eps
    return describe(op_list)


@pytest.mark.parametrize(("num_runs", "width"), [(1, 1), (1, 80), (1, 5120), (11, 96)])
@pytest.mark.parametrize(("center", "factor"), [(False, None), (False, 0.22), (True, 0.22)])
def test_a_residual_sum_and_its_norm(backend, dtype, guarded, num_runs, width, center, factor):
    hidden = guarded((3 * randn(3, 2 * num_runs * width)).to(dtype), margin=3)
    weight = guarded(randn(width, seed=1))
    bias = guarded(randn(width, seed=2)) if center else None

    def forward(batch):
        x, update = batch.hidden.chunk(2, dim=1)
        total = backend.add(x, update if factor is None else backend.scale(update, factor))
        return backend.add(total, backend.norm(total, weight, bias, eps=1e-5, center=center))  # reads both results

    assert check(backend, forward, hidden) == "AddNorm Add"


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("num_inputs", "hadamard", "permute"), [(70, 1, False), (577, 64, True), (1536, 512, False)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", get_args(Activation))
def test_an_activation_and_its_transform(backend, dtype, guarded, kind, gated, num_inputs, hadamard, permute):
    transform = random_transform(num_inputs, permute=permute, hadamard=hadamard).to(backend.device)

    def forward(batch):
        gate, up = batch.hidden.chunk(2, dim=1)
        return backend.prepare(backend.activate(gate, kind, up if gated else None), transform)

    hidden = guarded((3 * randn(2, 2 * num_inputs)).to(dtype), margin=3)
    assert check(backend, forward, hidden) == "ActivatePrepare"


def test_what_is_read_again_or_only_in_part_is_not_fused_away(backend, dtype, guarded):
    ops, weight, transform = backend, guarded(randn(16)), random_transform(16).to(backend.device)

    def norm(x):
        return ops.norm(x, weight, None, eps=1e-5, center=False)

    def product_read_again(x):
        product = ops.scale(x, 0.3)
        return ops.add(norm(ops.add(x, product)), product)

    def product_as_both_terms(x):
        product = ops.scale(x, 0.3)
        return ops.scale(norm(ops.add(product, product)), 2)

    def activations_read_again(x):
        activations = ops.activate(x[:, :16], "silu")
        return ops.add(ops.prepare(activations, transform), activations)

    passes = {
        "AddNorm": lambda x: norm(ops.add(ops.scale(x, 0.3), x)),
        "Scale AddNorm": lambda x: norm(ops.add(ops.scale(x, 0.3), ops.scale(x, 0.7))),
        "Scale AddNorm Add": product_read_again,
        "Scale AddNorm Scale": product_as_both_terms,
        "Add Norm": lambda x: norm(ops.add(x, x)[:, 16:]),
        "Add Communicate Norm": lambda x: norm(ops.communicate(ops.add(x, x), torch.Tensor.neg_)),
        "Activate Prepare": lambda x: ops.prepare(ops.activate(x, "silu")[:, 16:], transform),
        "Activate Prepare Add": activations_read_again,
    }
    for names, forward in passes.items():
        hidden = guarded(randn(2, 32).to(dtype))
        assert check(ops, lambda batch, forward=forward: forward(batch.hidden), hidden) == names


def test_any_pass_replays_like_its_ops_run_one_by_one(backend, dtype, guarded):
    names = set()
    for seed in range(6):
        forward = random_pass(backend, random.Random(seed), num_ops=20)
        names.update(check(backend, forward, guarded(randn(2, WIDTH, seed=seed).to(dtype))).split())
    assert names >= {"AddNorm", "ActivatePrepare"}
