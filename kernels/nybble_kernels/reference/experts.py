"""Routing, and products with the chosen experts. Gradients pass through activations and routing weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.routing import SUM_EPS, Routing, split_routes

ExpertMap = Callable[[int, Tensor], Tensor]  # given an expert's index and some rows, that expert's results for them


def route(logits: Tensor, routing: Routing) -> Tensor:
    """As `Backend.route`."""
    routing.check(logits.shape[1])
    scores = logits.float().softmax(1) if routing.scoring == "softmax" else logits.float().sigmoid()
    ranks = scores.detach()
    if routing.selection_bias is not None:
        ranks = ranks + routing.selection_bias
    ranks = ranks.masked_fill(ranks.isnan(), -torch.inf)
    if routing.num_groups > 1:
        ranks = _keep_best_groups(ranks, routing)
    experts = _best(ranks, routing.top_k)

    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + SUM_EPS)
    weights = weights * routing.scale
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[experts]
    return torch.cat([experts.float(), weights], dim=1)


def _best(ranks: Tensor, count: int) -> Tensor:
    """The indices of each row's largest values. Unlike topk, a stable sort puts the lowest of equals first."""
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :count]


def _keep_best_groups(ranks: Tensor, routing: Routing) -> Tensor:
    groups = torch.unflatten(ranks, 1, (routing.num_groups, -1))
    group_ranks = groups.topk(2, dim=2).values.sum(2)
    is_dropped = torch.ones_like(group_ranks, dtype=torch.bool).scatter(
        1, _best(group_ranks, routing.top_groups), False
    )
    return groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def choices_by_expert(routes: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that was chosen, with the choices of it in rising order. Token t's choice j is t * top_k + j."""
    experts = split_routes(routes)[0].flatten()
    chosen, counts = experts.unique(return_counts=True)
    return zip(chosen.tolist(), experts.argsort(stable=True).split(counts.tolist()), strict=True)


class GroupedLinear(torch.autograd.Function):
    """`Backend.expert_linear` in fp32, one expert at a time. It keeps no weight or activation for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, routes: Tensor, shape: tuple[int, int], product: ExpertMap, gradient: ExpertMap
    ) -> Tensor:
        """`shape` is one expert's. `product` maps inputs to outputs, and `gradient` maps their gradients back."""
        num_outputs, num_inputs = shape
        num_tokens, top_k = len(routes), routes.shape[1] // 2
        assert x.shape in ((num_tokens, num_inputs), (num_tokens, top_k * num_inputs))
        choices_per_input = top_k if x.shape[1] == num_inputs else 1
        groups = list(choices_by_expert(routes))

        inputs = x.reshape(-1, num_inputs)
        out = x.new_empty(num_tokens, top_k * num_outputs)
        outputs = out.view(-1, num_outputs)
        for expert, choices in groups:
            outputs[choices] = product(expert, inputs[choices // choices_per_input])
        ctx.saved = x.shape, shape, groups, choices_per_input, gradient
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_shape, (num_outputs, num_inputs), groups, choices_per_input, gradient = ctx.saved
        output_gradients = out_gradient.reshape(-1, num_outputs)
        x_gradient = out_gradient.new_zeros(x_shape)
        input_gradients = x_gradient.view(-1, num_inputs)
        for expert, choices in groups:
            input_gradients.index_add_(0, choices // choices_per_input, gradient(expert, output_gradients[choices]))
        return x_gradient, None, None, None, None


def combine(y: Tensor, routes: Tensor) -> Tensor:
    """As `Backend.combine`, with an fp32 result."""
    _, weights = split_routes(routes)
    outputs = torch.unflatten(y, 1, (weights.shape[1], -1)).unbind(1)
    total = outputs[0].float() * weights[:, :1]
    for choice in range(1, len(outputs)):
        total = total + outputs[choice].float() * weights[:, choice, None]
    return total
