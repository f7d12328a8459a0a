"""Routing and combining in each instruction set of the native back end, against the reference."""

import random
from dataclasses import replace

import pytest
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.fusion import merge
from nybble_kernels.oplist.fusion import fuse
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing, split_routes
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, relative_error
from tests.kernels.oplist.passes import describe

REFERENCE = ReferenceBackend()


@pytest.fixture
def ours(native):
    return CpuBackend(num_threads=3, native=native)


def random_routing(seed):
    """A rule, and the number of experts that it chooses among."""
    rng = random.Random(seed)
    num_groups, group_size = rng.choice([1, 1, 3, 8]), rng.choice([2, 5, 16, 33])
    top_groups, num_experts = rng.randint(1, num_groups), num_groups * group_size
    routing = Routing(
        scoring=rng.choice(["softmax", "sigmoid"]),
        top_k=rng.randint(1, min(10, top_groups * group_size)),
        normalize=rng.random() < 0.5,
        scale=rng.choice([1.0, 2.5]),
        num_groups=num_groups,
        top_groups=top_groups,
        selection_bias=rng.choice([None, randn(num_experts, seed=1) - 1]),  # ranks below zero beat dropped groups
        expert_scales=rng.choice([None, randn(num_experts, seed=2)]),
    )
    return routing, num_experts


def test_any_rule_chooses_the_references_experts_in_any_batch(ours):
    for seed in range(40):
        routing, num_experts = random_routing(seed)
        wide = torch.nn.functional.pad(randn(50, num_experts, seed=seed), (3, 20), value=torch.nan)
        logits = wide[:, 3:-20]
        routes = ours.route(logits, routing)
        experts, weights = split_routes(routes)
        expected_experts, expected_weights = split_routes(REFERENCE.route(logits, routing))
        assert torch.equal(experts, expected_experts), seed
        torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)
        assert torch.equal(ours.route(logits[7:8], routing), routes[7:8])


def test_ties_and_non_finite_logits_choose_distinct_experts_as_the_reference_does(ours):
    levels = torch.tensor([0, -200, 200, -torch.inf, torch.inf, torch.nan])
    for seed in range(40):
        routing, num_experts = random_routing(seed)
        generator = torch.Generator().manual_seed(seed)
        mixed = [levels[torch.randint(count, (num_experts,), generator=generator)] for count in range(2, 7)]
        logits = torch.cat([levels[:, None].expand(-1, num_experts), torch.stack(mixed)])
        routes = ours.route(logits, routing)
        torch.testing.assert_close(routes, REFERENCE.route(logits, routing), equal_nan=True)
        for experts in split_routes(routes)[0].tolist():
            assert len(set(experts) & set(range(num_experts))) == routing.top_k


@pytest.mark.parametrize(("top_k", "width"), [(1, 5), (3, 37), (8, 128)])
def test_combining_matches_in_any_batch(ours, top_k, width):
    y = randn(70, top_k * width)
    routes = REFERENCE.route(randn(70, 8, seed=1), Routing(scoring="softmax", top_k=top_k, normalize=False))
    together = ours.combine(y, routes)
    assert relative_error(together, REFERENCE.combine(y, routes)) < 1e-5
    assert torch.equal(ours.combine(y[9:10], routes[9:10]), together[9:10])


def test_routing_and_combining_take_no_job_of_their_own_and_replay_at_any_size(ours):
    router = ours.load(DenseWeight(randn(12, 64).bfloat16()), randn(12))
    routing = Routing(scoring="softmax", top_k=2, normalize=True)

    def forward(batch):
        routes = ours.route(ours.linear(batch.hidden, router, float32=True), routing)
        outputs = ours.concat(ours.clamp(batch.hidden, 1.0), batch.hidden)
        return ours.add(batch.hidden, ours.combine(outputs, routes))

    buffers = replace(make_batch([range(200)], [[0] * 13]), hidden=randn(200, 64, seed=1))
    assert describe(fuse(ours.record(forward, buffers), merge)) == "Linear RowChain"
    replay, together = ours.capture(forward, buffers), forward(buffers)
    for num_tokens in (200, 1, 53):
        assert torch.equal(replay(buffers.size._replace(num_tokens=num_tokens)), together[:num_tokens])
