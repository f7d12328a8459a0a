"""The native grouped product over stacked experts, on each instruction set."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from nybble_kernels.batch import BatchSize
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.fusion import merge
from nybble_kernels.doctor.inputs import random_superblocks, random_trellis
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, random_affine, random_codebook, relative_error

NUM_EXPERTS, TOP_K, NUM_INPUTS = 7, 3, 150
KINDS = {
    "affine": partial(random_affine, bits=4, group_size=64),
    "groups of 16": partial(random_affine, bits=6, group_size=16, zeros=False),
    "codebook": partial(random_codebook, bits=4, group_size=32),
    "pairs": partial(random_codebook, bits=4, group_size=64, pairs=True),
    "trellis": partial(random_trellis, bits=4, group_size=128, history=True),
    "superblocks": partial(random_superblocks, name="Q4_K"),
    "centred superblocks": partial(random_superblocks, name="Q6_K"),
    "dense": lambda *shape: DenseWeight(randn(*shape).bfloat16()),
}


def width_for(kind):
    return 256 if "superblocks" in kind else NUM_INPUTS


def uneven_routes(num_tokens, seed=0):
    """Every token chooses expert 4, none expert 0, and only the last one expert 6."""
    ranks = randn(num_tokens, NUM_EXPERTS, seed=seed)
    ranks[:, 4], ranks[:, 0], ranks[:, 6] = 9, -9, -9
    ranks[-1, 6] = 10
    return torch.cat([ranks.topk(TOP_K).indices.float(), torch.ones(num_tokens, TOP_K)], dim=1)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("num_outputs", "inputs_per_token"), [(64, 1), (64, TOP_K), (21, 1), (70, TOP_K)])
def test_a_grouped_product_matches_and_ignores_the_batch(native, num_outputs, inputs_per_token, kind, int8):
    ours = CpuBackend(num_threads=3, native=native, int8_activations=int8)
    reference = ReferenceBackend(int8_activations=int8)
    num_inputs = width_for(kind)
    weight = KINDS[kind](NUM_EXPERTS * num_outputs, num_inputs)
    bias = randn(NUM_EXPERTS * num_outputs) if kind != "codebook" else None
    experts = ours.load_experts(weight, bias, NUM_EXPERTS)
    x, routes = randn(26, inputs_per_token * num_inputs), uneven_routes(26)

    together = ours.expert_linear(x, experts, routes)
    expected = reference.expert_linear(x, reference.load_experts(weight, bias, NUM_EXPERTS), routes)
    assert relative_error(together, expected) < 5e-5
    for count in (1, 2, 5):
        assert torch.equal(ours.expert_linear(x[-count:], experts, routes[-count:]), together[-count:])


def test_a_recorded_grouped_product_follows_each_steps_routes(native):
    ours = CpuBackend(num_threads=2, native=native)
    experts = ours.load_experts(random_affine(NUM_EXPERTS * 64, 1100, 4, 128), randn(NUM_EXPERTS * 64), NUM_EXPERTS)
    x, routes = randn(25, 1100), uneven_routes(25)  # long enough that sums are continued from the output
    replay = ours.capture(lambda _: ours.expert_linear(x, experts, routes), make_batch([range(25)], [[0, 1]]))
    for num_tokens in (25, 1, 3):
        routes[:num_tokens] = uneven_routes(num_tokens, seed=num_tokens)
        alone = [ours.expert_linear(x[t : t + 1], experts, routes[t : t + 1]) for t in range(num_tokens)]
        assert torch.equal(replay(BatchSize(num_tokens=num_tokens, num_seqs=1, num_logits=0)), torch.cat(alone))


@pytest.mark.parametrize("num_outputs", [64, 21])
@pytest.mark.parametrize("up_kind", KINDS)
def test_gate_and_up_in_one_job_have_the_bits_of_two(native, up_kind, num_outputs):
    ours = CpuBackend(num_threads=3, native=native)
    shape = (NUM_EXPERTS * num_outputs, width_for(up_kind))
    gate = ours.load_experts(KINDS["affine"](*shape, seed=1), None, NUM_EXPERTS)
    up = ours.load_experts(KINDS[up_kind](*shape), randn(shape[0]), NUM_EXPERTS)
    x, routes = randn(6, shape[1]), uneven_routes(6)

    def forward(_):
        return ours.activate(ours.expert_linear(x, gate, routes), "silu", ours.expert_linear(x, up, routes))

    batch = make_batch([range(6)], [[0]])
    assert len(fuse(ours.record(forward, batch), merge).ops) == 2
    assert torch.equal(ours.capture(forward, batch)(batch.size), forward(None))


def test_a_narrow_dense_product_cut_along_tokens_has_the_bits_of_one_task(native):
    ours = CpuBackend(num_threads=3, native=native)
    router, x = ours.load(DenseWeight(randn(NUM_EXPERTS, 40)), randn(NUM_EXPERTS)), randn(130, 40, seed=1)
    assert torch.equal(ours.linear(x, router), torch.cat([ours.linear(part, router) for part in x.split(40)]))


def test_experts_can_be_exempt_from_rounding(native):
    weight, x, routes = KINDS["affine"](NUM_EXPERTS * 64, NUM_INPUTS), randn(2, NUM_INPUTS), uneven_routes(2)
    ours, reference = CpuBackend(num_threads=1, native=native), ReferenceBackend()
    experts = ours.load_experts(weight, None, NUM_EXPERTS)
    exact = replace(experts, stacked=ours.without_rounding(experts.stacked))
    expected = reference.expert_linear(x, reference.load_experts(weight, None, NUM_EXPERTS), routes)
    assert relative_error(ours.expert_linear(x, exact, routes), expected) < 5e-5
    assert relative_error(ours.expert_linear(x, experts, routes), expected) > 1e-3


@pytest.mark.parametrize("index", [-1, NUM_EXPERTS, torch.nan])
def test_a_route_to_no_expert_is_refused(native, index):
    ours = CpuBackend(num_threads=1, native=native)
    experts = ours.load_experts(KINDS["affine"](NUM_EXPERTS * 64, NUM_INPUTS), None, NUM_EXPERTS)
    routes = uneven_routes(2)
    routes[1, 2] = index
    with pytest.raises(IndexError, match="names no expert"):
        ours.expert_linear(randn(2, NUM_INPUTS), experts, routes)
