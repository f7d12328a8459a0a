"""Captured steps of the neighbouring ops that back ends fuse. On a GPU they replay from graphs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Experts
from nybble_kernels.batch import Batch, make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import (
    Call,
    Case,
    Ops,
    activations,
    decoding_spans,
    exact_values,
    fill_cache,
    head_size,
    prefill_spans,
)
from nybble_kernels.doctor.shapes import GROUP_SIZE, affine
from nybble_kernels.routing import Routing
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import DenseWeight

_NUM_EXPERTS = 8
_ROUTING = Routing(scoring="softmax", top_k=4, normalize=True)


def fused_cases(width: int) -> Iterator[Case]:
    """Each run of ops in a decode step, where a matmul is split along its inputs, and in a step with a prompt."""
    for spans in (decoding_spans(width), prefill_spans(width)):
        case = partial(Case, num_tokens=sum(map(len, spans)), waits=True)
        yield case("fused add, norm, activate", bind=partial(_row_ops, width, spans))
        yield case("linear, add, norm, prepare", bind=partial(_into_residual, width, spans))
        yield case("linear, activate, prepare", bind=partial(_into_activation, width, spans))
        yield case("linear, rotary, attention", bind=partial(_into_attention, width, spans), rounds_to_kv_dtype=True)
        yield case("route, experts, activate", bind=partial(_into_experts, width, spans))
        yield case("experts, combine, add, norm", bind=partial(_out_of_experts, width, spans))


def _row_ops(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    weight, transform = _norm_weight(ops, width), _transform(ops, width, permute=True)

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        x, update = hidden.chunk(2, dim=1)
        x = ops.add(x, ops.scale(update, 0.22))
        normed = ops.norm(x, weight, None, eps=1e-5, center=False)
        return ops.prepare(ops.activate(normed, "silu", x), transform)

    return _captured(ops, forward, spans, 2 * width)


def _into_residual(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    layer, weight, transform = _layer(ops, 4, width, width), _norm_weight(ops, width), _transform(ops, width)

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        residual, x = hidden.chunk(2, dim=1)
        residual = ops.add(residual, ops.linear(x, layer))
        prepared = ops.prepare(ops.norm(residual, weight, None, eps=1e-5, center=False), transform)
        return ops.add(residual, prepared)  # a layer goes on to use both

    return _captured(ops, forward, spans, 2 * width)


def _into_activation(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    layer, transform = _layer(ops, 4, 2 * width, width), _transform(ops, width)

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        gate, up = ops.linear(hidden, layer).chunk(2, dim=1)
        return ops.prepare(ops.activate(gate, "silu", up), transform)

    return _captured(ops, forward, spans, width)


def _into_attention(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    """As in the default recipe, the queries have a matmul of their own, and the result is transformed."""
    head_dim, kv_width = head_size(width), width // 4
    queries, keys_values = _layer(ops, 4, width, width), _layer(ops, 5, 2 * kv_width, width)
    transform = _transform(ops, width)
    frequencies = torch.logspace(0, -4, head_dim // 2).to(ops.device)
    _, num_blocks = inputs.shuffled_tables([span.stop for span in spans])
    cache = ops.new_kv_cache(num_blocks, kv_width // head_dim, head_dim)

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        angles = ops.rotary_angles(batch.positions, frequencies, 1.0)
        q = ops.linear(hidden, queries)
        k, v = ops.linear(hidden, keys_values).chunk(2, dim=1)
        q = ops.rotate(q, angles, head_dim)
        k = ops.rotate(k, angles, head_dim)
        mixed = ops.attention(q, k, v, cache, batch, group=0, scale=head_dim**-0.5, window=None)
        return ops.prepare(mixed, transform)

    call = _captured(ops, forward, spans, width)
    fill_cache(ops, cache)  # capturing may write to it
    return call


def _into_experts(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    """The router copies its first inputs, so that no rounding can change a token's experts."""
    router = ops.load(DenseWeight(torch.eye(_NUM_EXPERTS, width, dtype=torch.float16)))
    gate, up = (_experts(ops, (width // _ROUTING.top_k, width), seed) for seed in range(2))
    transform = _transform(ops, width)

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        routes = ops.route(ops.linear(hidden, router, float32=True), _ROUTING)
        gates, ups = ops.expert_linear(hidden, gate, routes), ops.expert_linear(hidden, up, routes)
        return ops.prepare(ops.activate(gates, "silu", ups), transform)

    return _captured(ops, forward, spans, width)


def _out_of_experts(width: int, spans: list[range], ops: Ops, num_tokens: int) -> Call:
    router = ops.load(DenseWeight(torch.eye(_NUM_EXPERTS, width, dtype=torch.float16)))
    num_channels = max(GROUP_SIZE, width // _NUM_EXPERTS)
    down = _experts(ops, (width, num_channels))
    weight, transform = _norm_weight(ops, width), _transform(ops, width)
    widths = [width, _ROUTING.top_k * num_channels]

    def forward(hidden: Tensor, batch: Batch) -> Tensor:
        residual, x = hidden.split(widths, dim=1)
        routes = ops.route(ops.linear(residual, router, float32=True), _ROUTING)
        residual = ops.add(residual, ops.combine(ops.expert_linear(x, down, routes), routes))
        prepared = ops.prepare(ops.norm(residual, weight, None, eps=1e-5, center=False), transform)
        return ops.add(residual, prepared)

    return _captured(ops, forward, spans, sum(widths))


def _captured(ops: Ops, forward: Callable[[Tensor, Batch], Tensor], spans: list[range], width: int) -> Call:
    """A replay of `forward` on random activations of that width."""
    tables, _ = inputs.shuffled_tables([span.stop for span in spans])
    step = make_batch(spans, tables)
    shape = (step.size.num_tokens, width)
    hidden = activations(ops, *shape)
    buffers = replace(make_batch(spans, tables, device=ops.device), hidden=hidden)

    def forward_batch(batch: Batch) -> Tensor:
        assert batch.hidden is not None
        return forward(batch.hidden, batch)

    replay = ops.capture(forward_batch, buffers)
    # Capturing may have overwritten the buffers.
    hidden.copy_(exact_values(*shape))
    buffers.positions.copy_(step.positions)
    buffers.seq_starts.copy_(step.seq_starts)
    buffers.logit_rows.copy_(step.logit_rows)
    buffers.page_tables[0].slots.copy_(step.page_tables[0].slots)
    buffers.page_tables[0].block_tables.copy_(step.page_tables[0].block_tables)
    return Call(lambda: replay(step.size).cpu())


def _layer(ops: Ops, bits: int, num_outputs: int, num_inputs: int) -> Any:
    return ops.load(inputs.random_weight(affine(bits), (num_outputs, num_inputs), ops.device))


def _experts(ops: Ops, shape: tuple[int, int], seed: int = 0) -> Experts[Any]:
    """`shape` is one expert's."""
    weight = inputs.random_weight(affine(4), (_NUM_EXPERTS * shape[0], shape[1]), ops.device, seed)
    return ops.load_experts(weight, None, _NUM_EXPERTS)


def _norm_weight(ops: Ops, width: int) -> Tensor:
    return inputs.randn(width, seed=2).to(ops.device)


def _transform(ops: Ops, width: int, *, permute: bool = False) -> InputTransform:
    return inputs.random_transform(width, permute=permute, hadamard=128).to(ops.device)
