"""What a case of `nybble doctor` is, and the inputs that several kinds of case share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.weights import Weight

Ops = Backend[Any]
PREFILL_TOKENS = 96  # enough for every back end to use its prefill kernels
LONG_TOKENS = 520  # enough for a GPU to multiply by a dequantized copy of the weight


class Call(NamedTuple):
    """A case whose inputs are on one back end, ready to run."""

    run: Callable[[], Tensor]
    read_bytes: int | None = None  # None where memory is not what bounds the op


@dataclass(frozen=True, slots=True)
class Case:
    """One op at one shape."""

    name: str
    num_tokens: int
    bind: Callable[[Ops, int], Call]  # takes num_tokens; each call places a new copy of the same inputs
    waits: bool = False  # the call returns to the host, so it cannot be captured
    rounds_to_kv_dtype: bool = False  # it caches what it computed, so it is only as exact as the cache's type
    is_float32: bool = False  # its result, whatever the type of the back end's activations
    comparable: Callable[[Tensor], Tensor] | None = None  # turns a result into the numbers whose error is measured


@lru_cache(maxsize=1)
def made(make: Callable[[], Weight]) -> Weight:
    """A weight is made when a case first needs it, and serves that case's copies and the cases right after."""
    return make()


@lru_cache(maxsize=4)
def exact_values(*shape: int, seed: int = 0) -> Tensor:
    """Exact in fp16 and bf16 alike, so that every back end starts from the same numbers."""
    return inputs.randn(*shape, seed=seed).bfloat16().half()


def activations(ops: Ops, *shape: int, seed: int = 0) -> Tensor:
    """`exact_values` on a back end."""
    return exact_values(*shape, seed=seed).to(ops.device, ops.dtype, copy=True)


def head_size(width: int) -> int:
    """The channels of an attention head. A quarter of the heads are KV heads."""
    return min(128, width // 4)


def decoding_spans(width: int) -> list[range]:
    """The new positions of a few decoding sequences, whose contexts end at different places in a page."""
    contexts = [width // 2 - 37 * s * width // 1024 for s in range(4)]
    return [range(context, context + 1) for context in contexts]


def prefill_spans(width: int) -> list[range]:
    """The new positions of a prompt's later chunk."""
    return [range(width // 4, width // 4 + PREFILL_TOKENS)]


def fill_cache(ops: Ops, cache: KVCache) -> None:
    """Only `attention` knows the pages' layout. It fills them cheaply if each is a sequence of its own."""
    num_blocks, kv_width = len(cache.keys), cache.num_kv_heads * cache.head_dim
    pages = make_batch([range(KV_BLOCK)] * num_blocks, [[b] for b in range(num_blocks)], device=ops.device)
    keys, values = (activations(ops, num_blocks * KV_BLOCK, kv_width, seed=seed) for seed in range(2))
    ops.attention(keys, keys, values, cache, pages, group=0, scale=1.0, window=None)
