"""The reference ops against transformers' own functions, in their results and in their gradients."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma4TextConfig, Glm4MoeConfig, GptOssConfig, GraniteMoeConfig, Qwen3MoeConfig
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeTopKRouter
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock, Qwen3MoeTopKRouter

from nybble_kernels.backend import ClampedSwiglu
from nybble_kernels.reference import attention
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing, split_routes
from nybble_kernels.weights import DenseWeight
from tests.builders import make_batch, randn, random_affine, relative_error

OPS = ReferenceBackend()
WIDTH, CHANNELS, NUM_EXPERTS, TOP_K = 32, 24, 12, 3
SOFTMAX = partial(Routing, scoring="softmax", top_k=TOP_K, normalize=True)


def assert_same_with_gradients(ours, theirs, x):
    outputs, gradients = [], []
    for function in (ours, theirs):
        leaf = x.clone().requires_grad_()
        output = function(leaf)
        outputs.append(output.detach())
        gradients += torch.autograd.grad(output, leaf, randn(*output.shape, seed=99))
    assert relative_error(*outputs) < 5e-5
    assert relative_error(*gradients) < 5e-5


def randomized(module):
    module.requires_grad_(False)
    for seed, tensor in enumerate(module.state_dict().values(), start=1):
        tensor.copy_(0.3 * randn(*tensor.shape, seed=seed))
    return module


def dense(x, weight, bias=None):
    return OPS.linear(x, OPS.load(DenseWeight(weight), bias), float32=True)


def by_expert(experts, weights):
    """[num_tokens, E] weights, since transformers does not always list the best expert first."""
    return torch.zeros(len(experts), NUM_EXPERTS).scatter(1, experts, weights)


def assert_routes_as(router, routing, logits_of):
    def theirs(x):
        _, weights, experts = router(x)
        return by_expert(experts, weights)

    assert_same_with_gradients(
        lambda x: by_expert(*split_routes(OPS.route(logits_of(x), routing))), theirs, randn(40, WIDTH)
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_qwens_router(normalize):
    sizes = {"hidden_size": WIDTH, "num_experts": NUM_EXPERTS, "num_experts_per_tok": TOP_K}
    router = randomized(Qwen3MoeTopKRouter(Qwen3MoeConfig(**sizes, norm_topk_prob=normalize)))
    assert_routes_as(router, SOFTMAX(normalize=normalize), partial(dense, weight=router.weight))


def test_granites_softmax_of_the_best_logits():
    config = GraniteMoeConfig(hidden_size=WIDTH, num_local_experts=NUM_EXPERTS, num_experts_per_tok=TOP_K)
    router = randomized(GraniteMoeTopKRouter(config))
    assert_routes_as(router, SOFTMAX(), partial(dense, weight=router.weight))


@pytest.mark.parametrize(("num_groups", "top_groups", "normalize"), [(1, 1, True), (4, 2, True), (3, 1, False)])
def test_glms_sigmoid_router_with_groups(num_groups, top_groups, normalize):
    config = Glm4MoeConfig(
        hidden_size=WIDTH,
        n_routed_experts=NUM_EXPERTS,
        num_experts_per_tok=TOP_K,
        n_group=num_groups,
        topk_group=top_groups,
        norm_topk_prob=normalize,
        routed_scaling_factor=2.5,
    )
    router = randomized(Glm4MoeTopkRouter(config))
    routing = Routing(
        scoring="sigmoid",
        top_k=TOP_K,
        normalize=normalize,
        scale=2.5,
        num_groups=num_groups,
        top_groups=top_groups,
        selection_bias=router.e_score_correction_bias,
    )
    assert_routes_as(router, routing, partial(dense, weight=router.weight))


def test_gemmas_router_with_a_scale_for_each_expert():
    config = Gemma4TextConfig(hidden_size=WIDTH, num_experts=NUM_EXPERTS, top_k_experts=TOP_K)
    router = randomized(Gemma4TextRouter(config))

    def logits_of(x):
        return dense(OPS.norm(x, router.scale * WIDTH**-0.5, None, eps=router.eps, center=False), router.proj.weight)

    assert_routes_as(router, SOFTMAX(expert_scales=router.per_expert_scale), logits_of)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 13}, "13 of 12 experts"),
        ({"num_groups": 5}, "do not form 5 equal groups"),
        ({"num_groups": 6, "top_groups": 1}, "3 of 2 experts"),
        ({"num_groups": 2, "top_groups": 3}, "3 of 2 groups"),
        ({"selection_bias": torch.zeros(11)}, r"shape \[11\]"),
        ({"scoring": "softplus"}, "softplus"),
    ],
)
def test_a_rule_that_cannot_choose_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        OPS.route(randn(2, NUM_EXPERTS), SOFTMAX(**settings))


def load_experts(weights, biases=None):
    """From [E, N, K] weights and [E, N] biases."""
    bias = None if biases is None else biases.flatten()
    return OPS.load_experts(DenseWeight(weights.flatten(0, 1)), bias, NUM_EXPERTS)


def mixture(x, logits, gate, up, down, activation):
    routes = OPS.route(logits, SOFTMAX())
    inner = OPS.activate(OPS.expert_linear(x, gate, routes), activation, OPS.expert_linear(x, up, routes))
    return OPS.combine(OPS.expert_linear(inner, down, routes), routes)


@pytest.mark.parametrize("num_tokens", [1, 20])
def test_qwens_mixture(num_tokens):
    config = Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=CHANNELS,
        num_experts=NUM_EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        experts_implementation="eager",
    )
    block = randomized(Qwen3MoeSparseMoeBlock(config))
    gate, up = map(load_experts, block.experts.gate_up_proj.chunk(2, dim=1))
    down = load_experts(block.experts.down_proj)
    assert_same_with_gradients(
        lambda x: mixture(x, dense(x, block.gate.weight), gate, up, down, "silu"),
        lambda x: block(x[None])[0],
        randn(num_tokens, WIDTH),
    )


def test_gpt_osss_mixture_with_biases_and_a_clamped_activation():
    config = GptOssConfig(
        hidden_size=WIDTH,
        intermediate_size=CHANNELS,
        num_local_experts=NUM_EXPERTS,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
    )
    block = randomized(gpt_oss.GptOssMLP(config))
    experts, router = block.experts, block.router
    gate, up = (load_experts(experts.gate_up_proj.mT[:, i::2], experts.gate_up_proj_bias[:, i::2]) for i in range(2))
    down = load_experts(experts.down_proj.mT, experts.down_proj_bias)
    activation = ClampedSwiglu(alpha=experts.alpha, limit=experts.limit)
    assert_same_with_gradients(
        lambda x: mixture(x, dense(x, router.weight, router.bias), gate, up, down, activation),
        lambda x: block(x[None])[0][0],
        3 * randn(20, WIDTH),  # so that a sixth of the products pass the limit
    )


@pytest.mark.parametrize("int8", [False, True])
def test_a_packed_expert_is_the_linear_layer_of_its_rows(int8):
    ops = ReferenceBackend(int8_activations=int8)
    weight, bias = random_affine(NUM_EXPERTS * 5, 40, 4, 32), randn(NUM_EXPERTS * 5)
    x, routes = randn(7, TOP_K * 40), ops.route(randn(7, NUM_EXPERTS), SOFTMAX())
    of_all = ops.linear(x.view(-1, 40), ops.load(weight, bias)).view(-1, NUM_EXPERTS, 5)
    expected = of_all[range(7 * TOP_K), split_routes(routes)[0].flatten()].view(7, -1)
    assert relative_error(ops.expert_linear(x, ops.load_experts(weight, bias, NUM_EXPERTS), routes), expected) < 1e-5


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("family", ["gpt-oss", "gemma2"])
def test_attention_with_sinks_or_a_soft_cap(monkeypatch, family, window):
    monkeypatch.setattr(attention, "_CHUNK_SCORES", 500)  # several chunks of queries
    layer = SimpleNamespace(num_key_value_groups=2, training=False, sinks=randn(4))
    options = {"sinks": layer.sinks} if family == "gpt-oss" else {"soft_cap": 2.0}
    eager = {"gpt-oss": gpt_oss.eager_attention_forward, "gemma2": partial(gemma2.eager_attention_forward, softcap=2.0)}
    age = torch.arange(21)[:, None] - torch.arange(21)
    mask = torch.where((age >= 0) & (age < (window or 21)), 0, -torch.inf)

    def ours(x):
        cache, batch = OPS.new_kv_cache(2, 2, 8), make_batch([range(21)], [[1, 0]])
        return OPS.attention(*x.split([32, 16, 16], dim=1), cache, batch, group=0, scale=0.5, window=window, **options)

    def theirs(x):
        q, k, v = x.view(1, 21, 8, 8).transpose(1, 2).split([4, 2, 2], dim=1)
        return eager[family](layer, q, k, v, mask, scaling=0.5)[0].view(21, 32)

    assert_same_with_gradients(ours, theirs, randn(21, 64))


def test_ministrals_factor_by_position():
    positions = torch.tensor([0, 16383, 16384, 32767, 32768, 262143], dtype=torch.int32)
    assert_same_with_gradients(
        lambda x: OPS.scale_by_position(x, positions, beta=0.1, period=16384),
        lambda x: x * get_llama_4_attn_scale(positions[None], 0.1, 16384)[0, 0],
        randn(6, WIDTH),
    )


def test_olmos_wide_norm_in_two_unequal_parts():
    norm = randomized(Olmo2RMSNorm(WIDTH, eps=1e-2))

    def ours(x):
        parts = slice(0, 8), slice(8, WIDTH)
        mean_square = sum(OPS.mean_square(x[:, part], WIDTH) for part in parts)
        return OPS.concat(*(OPS.split_norm(x[:, part], mean_square, norm.weight[part], eps=1e-2) for part in parts))

    assert_same_with_gradients(ours, norm, randn(5, WIDTH))


def test_elementwise_ops_on_known_values():
    x = torch.tensor([[-60.0, 1, 2, 30]])
    assert OPS.clamp(x, 8.0).tolist() == [[-8, 1, 2, 8]]
    capped = ReferenceBackend(dtype=torch.bfloat16).soft_cap(x, 30.0)  # logits stay fp32
    torch.testing.assert_close(capped, torch.tensor([[-28.920827, 0.999630, 1.997042, 22.847825]]))
