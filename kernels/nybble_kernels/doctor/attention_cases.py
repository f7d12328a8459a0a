"""The cases of attention, with each of its options."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from nybble_kernels.batch import make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import (
    PREFILL_TOKENS,
    Call,
    Case,
    Ops,
    activations,
    decoding_spans,
    fill_cache,
    head_size,
    prefill_spans,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Options:
    """How a case differs from plain attention."""

    kv_dtype: torch.dtype | None = None  # None is the back end's own
    head_dim: int | None = None  # None is the usual one for the width
    window: int | None = None
    has_sinks: bool = False
    soft_cap: float | None = None
    shares_cache: bool = False  # it has no keys and values of its own

    @property
    def shows_bandwidth(self) -> bool:
        """Measuring it takes many copies of the cache, so only the options that change the cache's layout do."""
        return self == _Options(kv_dtype=self.kv_dtype, head_dim=self.head_dim)


_VARIANTS = {
    "": _Options(),
    ", int8 KV": _Options(kv_dtype=torch.int8),
    ", head 512": _Options(head_dim=512),
    ", window": _Options(window=50),
    ", sinks": _Options(has_sinks=True),
    ", soft cap": _Options(soft_cap=2.0),
    ", shared KV": _Options(shares_cache=True),
}


def attention_cases(width: int) -> Iterator[Case]:
    """Each variant in a decode step, and in a step with a prompt."""
    for suffix, options in _VARIANTS.items():
        for step, spans in (("decode", decoding_spans(width)), ("prefill", prefill_spans(width))):
            yield Case(f"attention {step}{suffix}", sum(map(len, spans)), partial(_attention, width, spans, options))


def _attention(width: int, spans: list[range], options: _Options, ops: Ops, num_tokens: int) -> Call:
    head_dim = options.head_dim or head_size(width)
    num_heads = max(2, width // head_dim)
    num_kv_heads = max(1, num_heads // 4)
    tables, num_blocks = inputs.shuffled_tables([span.stop for span in spans])
    allocator = ops.with_kv_dtype(options.kv_dtype or ops.kv_dtype)  # `attention` takes the type from the cache
    cache = allocator.new_kv_cache(num_blocks, num_kv_heads, head_dim)
    fill_cache(ops, cache)

    widths = [num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim]
    q, k, v = activations(ops, num_tokens, sum(widths), seed=2).split(widths, dim=1)
    sinks = None
    if options.has_sinks:  # each weighs about as much as the whole context
        sinks = (math.log(spans[0].stop) + inputs.randn(num_heads)).to(ops.device)
    run = partial(
        ops.attention,
        q,
        None if options.shares_cache else k,
        None if options.shares_cache else v,
        cache,
        make_batch(spans, tables, device=ops.device),
        group=0,
        scale=head_dim**-0.5,
        window=options.window,
        sinks=sinks,
        soft_cap=options.soft_cap,
    )
    is_decoding = num_tokens < PREFILL_TOKENS
    return Call(run, cache.nbytes if is_decoding and options.shows_bandwidth else None)
