"""The fused kernels, and the rules that choose them. Run by test_kernels.py."""

import random
from dataclasses import replace
from typing import get_args

import pytest
import torch

from nybble_kernels.backend import Activation, ClampedSwiglu
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.triton.tiles import Tiling
from tests.builders import make_batch, randn, random_affine, random_transform, relative_error, shuffled_tables
from tests.kernels.oplist.passes import WIDTH, describe, random_pass


def with_hidden(hidden):
    return replace(make_batch([range(len(hidden))], [[0]], device=hidden.device), hidden=hidden)


def assert_same(backend, fused, unfused):
    if backend.is_emulated:
        assert torch.equal(fused, unfused)
    else:  # the compiler may order a fused kernel's sums differently
        assert relative_error(fused, unfused) < 32 * torch.finfo(backend.dtype).eps


def check(backend, forward, hidden):
    """Compares the fused pass with its ops one by one, and returns the names of what it was fused into."""
    batch = with_hidden(hidden)
    op_list = fuse_for_gpu(backend.record(forward, batch))
    assert_same(backend, backend.replay(op_list, batch), forward(batch))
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
    assert check(backend, forward, hidden) == "ThenPrepare"


@pytest.mark.parametrize(("width", "hadamard"), [(70, 1), (576, 64), (5120, 128), (1024, 1024)])
@pytest.mark.parametrize("with_sum", [False, True])
def test_a_norm_and_its_transform(backend, dtype, guarded, width, hadamard, with_sum):
    weight = guarded(randn(width, seed=1))
    transform = random_transform(width, permute=False, hadamard=hadamard).to(backend.device)

    def forward(batch):
        x, update = batch.hidden.chunk(2, dim=1)
        total = backend.add(x, update) if with_sum else x
        return backend.add(total, backend.prepare(backend.norm(total, weight, None, eps=1e-5, center=False), transform))

    assert check(backend, forward, guarded(randn(3, 2 * width).to(dtype), margin=3)) == "ThenPrepare Add"


def split_layer(backend, num_outputs, num_inputs, num_splits):
    layer = backend.load(random_affine(num_outputs, num_inputs, 4, 128, seed=num_splits), randn(num_outputs))
    return replace(layer, tiling=Tiling(tuple(plan._replace(splits=num_splits) for plan in layer.tiling.plans)))


def test_the_reader_of_a_matmul_adds_its_splits(backend, dtype, guarded):
    ops, weight, transform = backend, guarded(randn(96)), random_transform(96, hadamard=32).to(backend.device)
    thirds, halves, whole = (split_layer(ops, 96, 384, count) for count in (3, 2, 1))

    def norm(x):
        return ops.norm(x, weight, None, eps=1e-5, center=False)

    def read_twice(x):
        y = ops.linear(x, thirds)
        return ops.add(norm(y), y)

    passes = [
        ("AfterLinears", lambda x: norm(ops.linear(x, thirds))),
        ("AfterLinears", lambda x: norm(ops.add(x[:, :96], ops.scale(ops.linear(x, thirds), 0.3)))),
        ("AfterLinears", lambda x: ops.prepare(ops.linear(x, halves), transform)),
        ("AfterLinears", lambda x: ops.activate(ops.linear(x, thirds), "silu", ops.linear(x, halves))),
        ("AfterLinears", lambda x: ops.activate(ops.linear(x, whole), "silu", ops.linear(x, halves))),
        ("AfterLinears", lambda x: ops.activate(ops.linear(x, thirds)[:, 5:], "gelu")),
        ("AfterLinears", lambda x: ops.activate(x[:, :96], ClampedSwiglu(alpha=2, limit=1), ops.linear(x, halves))),
        ("Linear Clamp", lambda x: ops.clamp(ops.linear(x, halves), 1.0)),
        ("Linear AddNorm", lambda x: norm(ops.add(ops.linear(x, thirds), x[:, :96]))),
        ("Linear Norm Add", read_twice),
    ]
    for names, forward in passes:
        hidden = guarded(randn(3, 384).to(dtype))
        assert check(ops, lambda batch, forward=forward: forward(batch.hidden), hidden) == names


@pytest.mark.parametrize("spans", [[range(300, 301), range(5, 6)], [range(20), range(7, 8)]], ids=["decoding", "mixed"])
@pytest.mark.parametrize(("head_dim", "num_frequencies", "permute"), [(64, 32, False), (40, 6, True), (32, 0, False)])
def test_attention_with_its_matmuls_rotation_and_transform(
    backend, dtype, guarded, spans, head_dim, num_frequencies, permute
):
    ops, device = backend, backend.device
    queries, keys_values = split_layer(ops, 6 * head_dim, 384, 3), split_layer(ops, 4 * head_dim, 384, 2)
    frequencies = torch.logspace(0, -3, num_frequencies).to(device)
    transform = random_transform(6 * head_dim, permute=permute, hadamard=64).to(device)
    tables, num_blocks = shuffled_tables([span.stop for span in spans])
    batch = make_batch(spans, tables, device=device)
    batch = replace(batch, hidden=guarded((randn(len(batch.positions), 384) / 8).to(dtype)))
    caches = [ops.new_kv_cache(num_blocks, 2, head_dim) for _ in range(2)]
    for cache in caches:
        cache.keys.copy_(randn(*cache.keys.shape))
        cache.values.copy_(randn(*cache.values.shape, seed=1))

    def forward(batch, cache=caches[0]):
        angles = ops.rotary_angles(batch.positions, frequencies, 1.0) if num_frequencies else None
        q = ops.linear(batch.hidden, queries)
        k, v = ops.linear(batch.hidden, keys_values).chunk(2, dim=1)
        if angles is not None:
            q, k = ops.rotate(q, angles, head_dim), ops.rotate(k, angles, head_dim)
        return ops.prepare(ops.attention(q, k, v, cache, batch, group=0, scale=0.1, window=None), transform)

    op_list = fuse_for_gpu(ops.record(forward, batch))
    assert describe(op_list).removeprefix("RotaryAngles ") == "AfterLinears"
    assert_same(ops, ops.replay(op_list, batch), forward(batch, caches[1]))
    assert torch.equal(caches[0].keys, caches[1].keys) and torch.equal(caches[0].values, caches[1].values)


@pytest.mark.parametrize("spans", [[range(20, 21), range(5, 6)], [range(3), range(7, 8)]], ids=["decoding", "mixed"])
def test_a_layer_that_shares_a_cache_rotates_its_queries_and_writes_nothing(backend, dtype, guarded, spans):
    ops, device = backend, backend.device
    queries, frequencies = split_layer(ops, 32, 256, 2), torch.logspace(0, -3, 4).to(device)
    transform = random_transform(32, hadamard=16).to(device)
    options = {"group": 0, "scale": 0.1, "window": None, "sinks": guarded(randn(2)), "soft_cap": 0.5}
    batch = make_batch(spans, [[2, 0], [1]], device=device)
    batch = replace(batch, hidden=guarded((randn(len(batch.positions), 256) / 8).to(dtype)))
    cache = ops.new_kv_cache(3, 1, 16)
    cache.keys.copy_(randn(*cache.keys.shape))
    cache.values.copy_(randn(*cache.values.shape, seed=1))

    def forward(batch, k=None, v=None):
        angles = ops.rotary_angles(batch.positions, frequencies, 1.0)
        q = ops.rotate(ops.linear(batch.hidden, queries), angles, 16)
        return ops.prepare(ops.attention(q, k, v, cache, batch, **options), transform)

    written = forward(batch, *batch.hidden[:, :32].chunk(2, dim=1))
    keys, values = cache.keys.clone(), cache.values.clone()
    op_list = fuse_for_gpu(ops.record(forward, batch))
    assert describe(op_list) == "RotaryAngles AfterLinears"
    assert_same(ops, ops.replay(op_list, batch), written)
    assert torch.equal(forward(batch), written)
    assert torch.equal(cache.keys, keys) and torch.equal(cache.values, values)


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
    assert names >= {"AddNorm", "ThenPrepare"}
