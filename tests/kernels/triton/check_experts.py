"""`route`, `expert_linear` and `combine` against the reference, alone and fused. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.doctor.inputs import random_trellis
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing
from nybble_kernels.triton import choices, grouped_matmul
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.triton.tiles import MAX_SMALL_BATCH
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, random_affine, random_codebook, random_transform, relative_error
from tests.kernels.oplist.passes import describe

REFERENCE = ReferenceBackend()
ROUTERS = {
    "softmax": (7, Routing(scoring="softmax", top_k=3, normalize=False)),
    "all of them": (2, Routing(scoring="softmax", top_k=2, normalize=True)),
    "Gemma 4": (128, Routing(scoring="softmax", top_k=8, normalize=True, expert_scales=randn(128))),
    "groups": (
        30,
        Routing(
            scoring="sigmoid", top_k=4, normalize=True, scale=2.5, num_groups=5, top_groups=2, selection_bias=randn(30)
        ),
    ),
}
WEIGHTS = {
    "3 bits": lambda *shape: random_affine(*shape, 3, 64),
    "symmetric": lambda *shape: random_affine(*shape, 4, 128, zeros=False),
    "MXFP4": lambda *shape: random_codebook(*shape, 4, 32),
    "pairs": lambda *shape: random_codebook(*shape, 8, 128, pairs=True),
    "dense": lambda *shape: DenseWeight(randn(*shape, seed=3)),
    "trellis": lambda *shape: random_trellis(*shape, 5, 128, history=True),
}


@pytest.fixture
def ops(device, guarded):
    return TritonBackend(device, dtype=torch.float16)


def random_routes(num_tokens, num_experts, top_k, *, never=()):
    logits = randn(num_tokens, num_experts, seed=num_tokens)
    logits[:, list(never)] = -torch.inf
    return REFERENCE.route(logits, Routing(scoring="softmax", top_k=top_k, normalize=True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", ROUTERS)
def test_routers_choose_as_the_reference_whatever_the_logits(ops, guarded, router):
    num_experts, routing = ROUTERS[router]
    logits = 2 * randn(7, num_experts, seed=1)
    logits[1] = logits[1].round()  # ties
    logits[2], logits[3] = torch.nan, -torch.inf
    logits[4, 1], logits[5, 1], logits[6, 1:] = torch.nan, torch.inf, -torch.inf
    routes = ops.route(guarded(logits, margin=3), routing.to(ops.device))
    torch.testing.assert_close(routes.cpu(), REFERENCE.route(logits, routing), rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("num_tokens", [3, 21], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_token_meets_its_own_experts(backend, dtype, guarded, kind, num_tokens):
    # A shared input with a bias takes turns with an input for each choice.
    is_shared = (list(WEIGHTS).index(kind) % 2 == 0) == (num_tokens == 3)
    weight, bias = WEIGHTS[kind](5 * 37, 150), randn(5 * 37, seed=2) if is_shared else None
    x, routes = randn(num_tokens, 150 if is_shared else 450).to(dtype), random_routes(num_tokens, 5, 3, never=[1])
    experts = backend.load_experts(weight, None if bias is None else guarded(bias), 5)
    y = backend.expert_linear(guarded(x, margin=3), experts, guarded(routes))
    expected = REFERENCE.expert_linear(x, REFERENCE.load_experts(weight, bias, 5), routes)
    assert y.dtype == dtype and relative_error(y, expected) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("kind", "num_tokens", "shape"),
    [("symmetric", 2, (130, 1100)), ("dense", 2, (130, 1100)), ("symmetric", 150, (16, 32)), ("dense", 150, (16, 32))],
)
def test_splits_several_tiles_and_tall_tiles(ops, guarded, monkeypatch, kind, num_tokens, shape):
    monkeypatch.setattr(choices, "_SORT_BLOCK", 128)
    weight, bias = WEIGHTS[kind](2 * shape[0], shape[1]), 10 * randn(2 * shape[0], seed=2)
    x, routes = randn(num_tokens, shape[1]).half(), random_routes(num_tokens, 2, 1, never=[0])
    y = ops.expert_linear(guarded(x), ops.load_experts(weight, guarded(bias), 2), guarded(routes))
    expected = REFERENCE.expert_linear(x, REFERENCE.load_experts(weight, bias, 2), routes)
    assert relative_error(y, expected) < 8 * torch.finfo(y.dtype).eps


@pytest.mark.parametrize("counts", [[17, 0, 1, 16], [1] * 20, [0, 0, 33]])
def test_the_sort_is_stable_and_the_grid_has_a_program_for_every_block(ops, guarded, monkeypatch, counts):
    monkeypatch.setattr(choices, "_SORT_BLOCK", 16)
    counts = torch.tensor(counts)
    experts = torch.arange(len(counts)).repeat_interleave(counts)[randn(int(counts.sum())).argsort()]
    order = choices.sort_choices(guarded(torch.stack([experts, -experts], 1).float()), len(counts))
    assert order.tolist() == [0, *counts.cumsum(0).tolist(), *experts.argsort(stable=True).tolist()]
    assert choices.count_blocks(len(experts), 1, len(counts), 16) >= (counts / 16).ceil().sum()


@pytest.mark.parametrize("num_tokens", [5, 17])
def test_a_step_reads_each_chosen_expert_once_and_no_other(ops, guarded, monkeypatch, num_tokens):
    if not ops.is_emulated:
        pytest.skip("only the interpreter can watch a kernel")
    multiply, first_rows = grouped_matmul.multiply_dense, []

    def watched(x_ptr, x_live, w_ptr, first, end, n, *rest):
        first_rows.append(int(n.handle.data[0]))
        return multiply(x_ptr, x_live, w_ptr, first, end, n, *rest)

    monkeypatch.setattr(grouped_matmul, "multiply_dense", watched)
    routes = random_routes(num_tokens, 8, 2, never=[0, 5])
    ops.expert_linear(randn(num_tokens, 16).half(), ops.load_experts(DenseWeight(randn(32, 16)), None, 8), routes)
    assert sorted(first_rows) == (4 * routes[:, :2].unique()).tolist()


def test_a_token_gets_the_same_bits_in_any_small_batch(ops, guarded):
    experts, router = (
        ops.load_experts(random_affine(3 * 19, 1024, 4, 128), None, 3),
        ops.load(DenseWeight(randn(3, 1024))),
    )
    x, routes = guarded(randn(MAX_SMALL_BATCH, 1024).half()), guarded(random_routes(MAX_SMALL_BATCH, 3, 1))
    together, logits = ops.expert_linear(x, experts, routes), ops.linear(x, router, float32=True)
    for rows in (slice(37, 38), slice(5, 9)):
        assert torch.equal(ops.expert_linear(x[rows], experts, routes[rows]), together[rows])
        assert torch.equal(ops.linear(x[rows], router, float32=True), logits[rows])


def test_a_routers_logits_are_summed_in_fp32_with_one_bias(backend, dtype, guarded):
    weight, bias, x = DenseWeight(randn(70, 600).to(dtype)), 10 * randn(70), randn(17, 600, seed=1).to(dtype)
    y = backend.linear(guarded(x, margin=3), backend.load(weight, guarded(bias)), float32=True)
    assert relative_error(y, REFERENCE.linear(x, REFERENCE.load(weight, bias))) < 1e-5


def test_combining_gives_the_references_bits(backend, dtype, guarded):
    y, routes = randn(2, 5 * 600).to(dtype), random_routes(2, 9, 5)
    out = backend.combine(guarded(y, margin=3), guarded(routes, margin=1))
    assert torch.equal(out.cpu(), REFERENCE.combine(y, routes).to(dtype))


def mixture(ops, width, inner):
    """A layer of 4 experts, as a decoder calls it."""
    router = ops.load(DenseWeight(randn(4, width, seed=1) / width**0.5), randn(4) / 4)
    gate, up = (ops.load_experts(random_affine(4 * inner, width, bits, 64), None, 4) for bits in (3, 4))
    down = ops.load_experts(random_affine(4 * width, inner, 4, 64), randn(4 * width), 4)
    routing = Routing(scoring="softmax", top_k=2, normalize=True)
    transform = random_transform(2 * inner, permute=False, hadamard=16).to(ops.device)

    def forward(x):
        routes = ops.route(ops.linear(x, router, float32=True), routing)
        mixed = ops.activate(ops.expert_linear(x, gate, routes), "silu", ops.expert_linear(x, up, routes))
        return ops.combine(ops.expert_linear(ops.prepare(mixed, transform), down, routes), routes)

    return forward


@pytest.mark.parametrize(("num_tokens", "width", "inner"), [(1, 256, 256), (17, 16, 16)])
def test_a_fused_layer_gives_the_bits_of_its_ops(ops, guarded, monkeypatch, num_tokens, width, inner):
    monkeypatch.setattr(grouped_matmul, "_MIN_SPLIT_INPUTS", 128)
    monkeypatch.setattr("nybble_kernels.triton.dense._MIN_SPLIT_INPUTS", 128)
    layer, hidden = mixture(ops, width, inner), guarded(randn(num_tokens, width).half() / 4)
    batch = replace(make_batch([range(num_tokens)], [[0, 1]], device=ops.device), hidden=hidden)
    op_list = fuse_for_gpu(ops.record(lambda batch: layer(batch.hidden), batch))
    assert describe(op_list) == "AfterLinears SortChoices AfterLinears AfterLinears"
    fused = ops.replay(op_list, batch)
    assert torch.equal(fused, layer(hidden))
    assert relative_error(fused, mixture(REFERENCE, width, inner)(hidden.cpu())) < 32 * torch.finfo(fused.dtype).eps


def test_other_routes_get_another_sort_and_routes_that_are_read_again_stay(ops, guarded):
    experts = ops.load_experts(DenseWeight(randn(32, 16)), None, 2)
    routing = Routing(scoring="sigmoid", top_k=1, normalize=False)
    routers = [ops.load(DenseWeight(randn(2, 16, seed=seed))) for seed in (1, 2)]

    def forward(batch):
        x = batch.hidden
        for router in routers:
            routes = ops.route(ops.linear(x, router, float32=True), routing)
            x = ops.expert_linear(ops.expert_linear(x, experts, routes), experts, routes)
        return ops.add(ops.combine(x, routes), x)

    batch = replace(make_batch([range(17)], [[0, 1]], device=ops.device), hidden=guarded(randn(17, 16).half()))
    op_list = fuse_for_gpu(ops.record(forward, batch))
    assert describe(op_list) == 2 * "AfterLinears SortChoices GroupedLinear GroupedLinear " + "Combine Add"
    assert torch.equal(ops.replay(op_list, batch), forward(batch))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_of_nan_chooses_the_first_tokens_experts_and_spoils_no_other_row(ops, guarded):
    layer, hidden = mixture(ops, 16, 16), guarded(randn(4, 16).half())
    hidden[3] = torch.nan
    batch = replace(make_batch([range(1)] * 4, [[0]] * 4, device=ops.device), hidden=hidden)
    batch.positions[3] = -1

    def replay(forward):
        return ops.replay(fuse_for_gpu(ops.record(lambda batch: forward(batch.hidden), batch)), batch)

    assert torch.equal(replay(layer)[:3], layer(hidden[:3]))
    router, routing = ops.load(DenseWeight(randn(7, 16))), ROUTERS["softmax"][1]
    routes = replay(lambda x: ops.route(ops.linear(x, router, float32=True), routing))
    assert torch.equal(routes[3], routes[0]) and not torch.equal(routes[2], routes[0])


def test_no_tokens_give_no_rows(ops):
    assert mixture(ops, 16, 16)(torch.zeros(0, 16, dtype=ops.dtype, device=ops.device)).shape == (0, 16)
