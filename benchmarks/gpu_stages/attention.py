"""Stage: paged attention, with its write to the cache, beside torch's attention on contiguous keys and values."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gpu_stages.job import Job
from gpu_stages.sizes import AttentionShape
from gpu_stages.steps import new_buffers, write_step
from nybble_kernels.backend import Backend, KVCache
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.inputs import shuffled_tables
from nybble_kernels.doctor.timing import time_calls

_TABLE = "One layer's attention, with its write to the paged cache, and torch's on contiguous memory."
_MAX_PROMPT_COPIES = 4  # arithmetic bounds a prompt's attention, so the cache does not help it


def prepare(job: Job) -> None:
    """Check each shape against torch."""
    ops = job.backend()
    for shape in job.sizes.attention_shapes:
        with job.attempt(_name(shape)):
            step = _Step(job, ops, shape)
            expected = _by_token(step.run_torch(step.keys, step.values))
            limit = 2 * tolerance(ops.dtype)  # torch's rounds too
            job.check_close(_name(shape), step.run(step.cache), expected, limit)


def measure(job: Job) -> None:
    """Time both in a CUDA graph, over more copies of the keys and values than the cache holds."""
    ops = job.backend()
    for shape in job.sizes.attention_shapes:
        with job.attempt(f"timing {_name(shape)}"):
            _time(job, _Step(job, ops, shape), shape)


class _Step:
    """Random inputs of one layer's attention, in both layouts."""

    def __init__(self, job: Job, ops: Backend[Any], shape: AttentionShape) -> None:
        model = job.sizes.main_model
        num_seqs, num_new, context = shape
        self._ops = ops
        self._scale = model.head_dim**-0.5
        self._is_prompt = num_new > 1
        randn = partial(torch.randn, dtype=ops.dtype, device=ops.device)
        # torch's layout is [sequence, head, position, head_dim].
        self._queries = randn(num_seqs, model.num_attention_heads, num_new, model.head_dim)
        self.keys = randn(num_seqs, model.num_key_value_heads, context, model.head_dim)
        self.values = torch.randn_like(self.keys)

        tables, num_blocks = shuffled_tables([context] * num_seqs)
        self.cache = ops.new_kv_cache(num_blocks, model.num_key_value_heads, model.head_dim)
        buffers = new_buffers(
            ops.device, max_tokens=max(context, num_seqs), max_seqs=num_seqs, max_model_len=job.sizes.max_model_len
        )
        any_queries = randn(context, model.hidden_size)
        for seq, table in enumerate(tables):  # only the back end knows how to fill its pages
            self._batch = buffers.first(write_step(buffers, [range(context)], [table], model.vocab_size))
            self._inputs = any_queries, _by_token(self.keys[seq : seq + 1]), _by_token(self.values[seq : seq + 1])
            self.run(self.cache)

        spans = [range(context - num_new, context)] * num_seqs
        self._batch = buffers.first(write_step(buffers, spans, tables, model.vocab_size))
        self._inputs = tuple(_by_token(x[:, :, -num_new:]) for x in (self._queries, self.keys, self.values))

    def run(self, cache: KVCache) -> Tensor:
        return self._ops.attention(*self._inputs, cache, self._batch, group=0, scale=self._scale, window=None)

    def run_torch(self, keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            self._queries, keys, values, is_causal=self._is_prompt, scale=self._scale, enable_gqa=True
        )


def _by_token(x: Tensor) -> Tensor:
    """From torch's layout to [num_tokens, heads * head_dim]."""
    return x.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()


def _name(shape: AttentionShape) -> str:
    if shape.num_new > 1:
        return f"a prompt of {shape.context}"
    return f"decoding {shape.num_seqs} at {shape.context}"


def _time(job: Job, step: _Step, shape: AttentionShape) -> None:
    nbytes = step.keys.nbytes + step.values.nbytes
    count = job.num_copies(nbytes)
    if shape.num_new > 1:
        count = min(count, _MAX_PROMPT_COPIES)
    cache = step.cache
    caches = [replace(cache, keys=cache.keys.clone(), values=cache.values.clone()) for _ in range(count)]
    own_s = time_calls(job.device, [partial(step.run, copy) for copy in caches])
    show = partial(job.figure, _TABLE, _name(shape))
    show("us", f"{own_s * 1e6:.1f}", seconds=own_s)
    if shape.num_new == 1:
        show("bandwidth", f"{nbytes / own_s / job.bandwidth:.0%}")
    calls = [partial(step.run_torch, step.keys.clone(), step.values.clone()) for _ in range(count)]
    torch_s = time_calls(job.device, calls)
    show("torch's us", f"{torch_s * 1e6:.1f}", seconds=torch_s)
    show("speed-up", f"{torch_s / own_s:.2f}")
