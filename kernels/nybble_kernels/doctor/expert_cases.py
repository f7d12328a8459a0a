"""The cases of a mixture of experts: the router, the grouped products and their weighted sum."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import LONG_TOKENS, PREFILL_TOKENS, Call, Case, Ops, activations, exact_values, made
from nybble_kernels.doctor.shapes import GROUP_SIZE
from nybble_kernels.packing import round_up
from nybble_kernels.reference.experts import route
from nybble_kernels.routing import Routing, split_routes
from nybble_kernels.weight_format import SUPERBLOCK
from nybble_kernels.weights import DenseWeight, Weight

_ROUTED_EXPERTS = 120  # which is no power of two


@dataclass(frozen=True, slots=True)
class _Product:
    """One projection of all experts, and the sizes of step at which it is checked."""

    make: Callable[[], Weight]
    token_counts: tuple[int, ...] = (1, PREFILL_TOKENS)
    num_experts: int = 8
    top_k: int = 4
    has_own_inputs: bool = False  # each of a token's experts, as in the down projection
    has_bias: bool = False
    shows_bandwidth: bool = False  # which takes loading hundreds of copies, so only the usual formats do


def expert_cases(width: int) -> Iterator[Case]:
    """A layer's experts together are as large as one of the other cases' weights."""
    for num_tokens in (1, PREFILL_TOKENS):
        yield Case("linear router", num_tokens, partial(_router, width), is_float32=True)
    for name, routing in _routings().items():
        bind = partial(_route, routing)
        yield Case(f"route {name}", PREFILL_TOKENS, bind, is_float32=True, comparable=_weights_by_expert)
    for name, product in _products(width).items():
        for num_tokens in product.token_counts:
            yield Case(f"experts {name}", num_tokens, partial(_expert_linear, product))
    yield Case("combine", PREFILL_TOKENS, partial(_combine, width))


def _routings() -> dict[str, Routing]:
    vector = inputs.randn(_ROUTED_EXPERTS, seed=1)
    return {
        "softmax": Routing(scoring="softmax", top_k=8, normalize=False),
        "softmax, scaled": Routing(scoring="softmax", top_k=6, normalize=True, expert_scales=vector.exp()),
        "sigmoid, groups": Routing(
            scoring="sigmoid", top_k=8, normalize=True, scale=2.5, num_groups=8, top_groups=3, selection_bias=vector / 8
        ),
    }


def _products(width: int) -> dict[str, _Product]:
    square = (width, width)
    symmetric = partial(inputs.random_affine, *square, 4, GROUP_SIZE, zeros=False)
    ragged = partial(inputs.random_affine, width - 24, width - 20, 4, 32)
    return {
        "symmetric 4-bit": _Product(symmetric, (1, PREFILL_TOKENS, LONG_TOKENS), shows_bandwidth=True),
        "4-bit, 8 of 64": _Product(symmetric, (16,), num_experts=64, top_k=8),
        "4-bit, ragged, down": _Product(ragged, has_own_inputs=True, has_bias=True),
        "codebook 4-bit, g32": _Product(partial(inputs.random_codebook, *square, 4, 32), has_bias=True),  # as MXFP4
        "Q4_K": _Product(partial(inputs.random_superblocks, width, round_up(width, SUPERBLOCK), "Q4_K")),
        "trellis 3-bit": _Product(partial(inputs.random_trellis, *square, 3, GROUP_SIZE), shows_bandwidth=True),
        "dense": _Product(lambda: DenseWeight(exact_values(*square))),
    }


def _router(width: int, ops: Ops, num_tokens: int) -> Call:
    layer = ops.load(DenseWeight(exact_values(_ROUTED_EXPERTS, width)), inputs.randn(_ROUTED_EXPERTS))
    return Call(partial(ops.linear, activations(ops, num_tokens, width, seed=1), layer, float32=True))


def _route(routing: Routing, ops: Ops, num_tokens: int) -> Call:
    logits = inputs.randn(num_tokens, _ROUTED_EXPERTS).to(ops.device)
    return Call(partial(ops.route, logits, routing.to(ops.device)))


def _weights_by_expert(routes: Tensor) -> Tensor:
    """[num_tokens, E], zero for the experts not chosen. Beside their indices, an error in the weights would vanish."""
    experts, weights = split_routes(routes.cpu())
    return torch.zeros(len(routes), _ROUTED_EXPERTS).scatter_add(1, experts, weights)


def _uneven_routes(num_tokens: int, num_experts: int, top_k: int) -> Tensor:
    """Routes in which every token chooses the last expert, and none the second."""
    bias = torch.zeros(num_experts)
    bias[1], bias[-1] = -1, 1
    routing = Routing(scoring="softmax", top_k=top_k, normalize=True, selection_bias=bias)
    return route(inputs.randn(num_tokens, num_experts), routing)


def _expert_linear(product: _Product, ops: Ops, num_tokens: int) -> Call:
    weight = made(product.make)
    num_rows, num_inputs = weight.shape
    experts = ops.load_experts(weight, inputs.randn(num_rows) if product.has_bias else None, product.num_experts)
    routes = _uneven_routes(num_tokens, product.num_experts, product.top_k)
    x = activations(ops, num_tokens, product.top_k * num_inputs if product.has_own_inputs else num_inputs, seed=1)
    num_chosen = len(set(split_routes(routes)[0].flatten().tolist()))
    read_bytes = experts.nbytes * num_chosen // product.num_experts
    run = partial(ops.expert_linear, x, experts, routes.to(ops.device))
    return Call(run, read_bytes if product.shows_bandwidth and num_tokens < PREFILL_TOKENS else None)


def _combine(width: int, ops: Ops, num_tokens: int) -> Call:
    routes = _uneven_routes(num_tokens, num_experts=8, top_k=4).to(ops.device)
    return Call(partial(ops.combine, activations(ops, num_tokens, 4 * width), routes))
