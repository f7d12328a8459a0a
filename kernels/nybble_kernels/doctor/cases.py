"""Each op of the back end interface, with inputs that can be placed on any back end."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache, partial
from typing import get_args

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Draw
from nybble_kernels.batch import make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import (
    PREFILL_TOKENS,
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
from nybble_kernels.doctor.fused_cases import fused_cases
from nybble_kernels.doctor.shapes import GROUP_SIZE
from nybble_kernels.packing import WIDTHS
from nybble_kernels.weights import DenseWeight, Weight

_LONG_TOKENS = 520  # enough for a GPU to multiply by a dequantized copy of the weight


def cases(width: int) -> Iterator[Case]:
    """All the cases, for a model `width` channels wide: a power of two, 128 or more."""
    yield from _weight_cases(width)
    activates = (f"activate {kind}" for kind in get_args(Activation))
    for name in ("prepare", "add", "scale", "norm rms", "norm layer", "rotary", *activates, "logit rows"):
        yield Case(name, PREFILL_TOKENS, partial(_row_op, name, width))
    yield from _attention_cases(width)
    yield from fused_cases(width)
    yield Case("sample", len(_DRAWS), partial(_sample, 16 * width), waits=True)


def _weight_cases(width: int) -> Iterator[Case]:
    square = (width, width)
    symmetric = partial(inputs.random_affine, *square, zeros=False)
    weights: dict[str, Callable[[], Weight]] = {
        **{f"affine {bits}-bit": partial(inputs.random_affine, *square, bits, GROUP_SIZE) for bits in WIDTHS},
        # The default recipe's usual formats.
        **{f"symmetric {bits}-bit": partial(symmetric, bits, GROUP_SIZE) for bits in (3, 4, 5, 6)},
        "symmetric 4-bit, g256": partial(symmetric, 4, 256),
        "symmetric 5-bit, g64": partial(symmetric, 5, 64),
        # Groups that are shorter than a block of codes, as in GGUF and NVFP4.
        "affine 4-bit, g16": partial(inputs.random_affine, *square, 4, 16),
        "symmetric 6-bit, g16": partial(symmetric, 6, 16),
        "codebook 4-bit, g16": partial(inputs.random_codebook, *square, 4, 16),
        "affine 4-bit, ragged": partial(inputs.random_affine, width - 5, width - 20, 4, 32, zeros=False),
        "codebook 4-bit": partial(inputs.random_codebook, *square, 4, GROUP_SIZE),
        "codebook 4-bit, pairs": partial(inputs.random_codebook, *square, 8, GROUP_SIZE, pairs=True),
        "dense": lambda: DenseWeight(exact_values(*square)),
    }
    token_counts = {
        "affine 4-bit": (1, 16, PREFILL_TOKENS, _LONG_TOKENS),
        "symmetric 5-bit": (1, 16, PREFILL_TOKENS, _LONG_TOKENS),
        "affine 4-bit, g16": (1, PREFILL_TOKENS, _LONG_TOKENS),
        "affine 4-bit, ragged": (1, PREFILL_TOKENS, _LONG_TOKENS),
        "codebook 4-bit, pairs": (1, PREFILL_TOKENS, _LONG_TOKENS),
    }
    for name, make in weights.items():
        for num_tokens in token_counts.get(name, (1, PREFILL_TOKENS)):
            yield Case(f"linear {name}", num_tokens, partial(_linear, make))
    for name in ("affine 4-bit", "affine 4-bit, g16", "codebook 4-bit, pairs", "dense"):
        yield Case(f"embed {name}", PREFILL_TOKENS, partial(_embed, weights[name]))


def _attention_cases(width: int) -> Iterator[Case]:
    decoding, chunk = decoding_spans(width), prefill_spans(width)
    for suffix, kv_dtype in (("", None), (", int8 KV", torch.int8)):
        attention = partial(_attention, width, kv_dtype=kv_dtype)
        yield Case(f"attention decode{suffix}", len(decoding), partial(attention, decoding, None))
        yield Case(f"attention prefill{suffix}", PREFILL_TOKENS, partial(attention, chunk, None))
    yield Case("attention prefill, window", PREFILL_TOKENS, partial(_attention, width, chunk, 50))


@lru_cache(maxsize=1)
def _made(make: Callable[[], Weight]) -> Weight:
    """A weight is made when a case first needs it, and serves that case's copies and the cases right after."""
    return make()


def _linear(make: Callable[[], Weight], ops: Ops, num_tokens: int) -> Call:
    weight = _made(make)
    num_outputs, num_inputs = weight.shape
    is_ragged = num_outputs != num_inputs
    layer = ops.load(weight, inputs.randn(num_outputs) if is_ragged else None)
    x = activations(ops, num_tokens, num_inputs, seed=1)
    return Call(partial(ops.linear, x, layer), layer.nbytes if num_tokens < PREFILL_TOKENS else None)


def _embed(make: Callable[[], Weight], ops: Ops, num_tokens: int) -> Call:
    """The first ids and the last fall outside the table."""
    weight = _made(make)
    ids = torch.linspace(0, weight.shape[0] + 10, num_tokens).to(ops.device, torch.int32)
    return Call(partial(ops.embed, ids, ops.load(weight), 5))


def _row_op(name: str, width: int, ops: Ops, num_tokens: int) -> Call:
    """In a model these find their input in the cache, where the op before left it."""
    x, y = (activations(ops, num_tokens, width, seed=seed) for seed in range(2))
    weight, bias = (inputs.randn(width, seed=seed).to(ops.device) for seed in (2, 3))
    transform = inputs.random_transform(width, hadamard=128).to(ops.device)
    batch = make_batch([range(num_tokens)], [[0] * num_tokens], device=ops.device)
    batch.logit_rows.copy_(batch.logit_rows.flip(0))
    positions, head_dim = batch.positions * 300, head_size(width)
    frequencies = torch.logspace(0, -4, head_dim // 2).to(ops.device)
    runs: dict[str, Callable[[], Tensor]] = {
        "prepare": lambda: ops.prepare(x, transform),
        "add": lambda: ops.add(x, y),
        "scale": lambda: ops.scale(x, 0.22),
        "norm rms": lambda: ops.norm(x, weight, None, eps=1e-5, center=False),
        "norm layer": lambda: ops.norm(x, weight, bias, eps=1e-5, center=True),
        "rotary": lambda: ops.rotate(x, ops.rotary_angles(positions, frequencies, 1.1), head_dim),
        **{f"activate {kind}": partial(ops.activate, x, kind, y) for kind in get_args(Activation)},
        "logit rows": lambda: ops.logit_rows(x, batch),
    }
    return Call(runs[name])


def _attention(
    width: int, spans: list[range], window: int | None, ops: Ops, num_tokens: int, kv_dtype: torch.dtype | None = None
) -> Call:
    head_dim, kv_width = head_size(width), width // 4
    tables, num_blocks = inputs.shuffled_tables([span.stop for span in spans])
    allocator = copy(ops)  # `attention` takes the type from the cache
    allocator.kv_dtype = kv_dtype or ops.kv_dtype
    cache = allocator.new_kv_cache(num_blocks, kv_width // head_dim, head_dim)
    fill_cache(ops, cache)

    q, k, v = activations(ops, num_tokens, width + 2 * kv_width, seed=2).split([width, kv_width, kv_width], dim=1)
    batch = make_batch(spans, tables, device=ops.device)
    run = partial(ops.attention, q, k, v, cache, batch, group=0, scale=head_dim**-0.5, window=window)
    return Call(run, cache.nbytes if num_tokens < PREFILL_TOKENS else None)


_DRAWS = [
    Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5),
    Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.6),
    Draw(temperature=2.0, top_k=20, top_p=1.0, min_p=0.0, uniform=0.8),
    Draw(temperature=1.5, top_k=50, top_p=0.7, min_p=0.0, uniform=0.3),
    Draw(temperature=1.5, top_k=0, top_p=1.0, min_p=0.1, uniform=0.9),
    Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5),  # for a row with a NaN
]


def _sample(vocab_size: int, ops: Ops, num_tokens: int) -> Call:
    # A few tokens hold most of the weight, as in a model, so rounding does not move a draw to a neighbour.
    logits = 4 * inputs.randn(num_tokens, vocab_size).to(ops.device)
    logits[-1, 7] = torch.nan
    return Call(lambda: torch.tensor(ops.sample(logits, _DRAWS)))
