"""Stage: the short convolution, the delta rule and latent attention, against the roofline."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_stages.job import Job
from gpu_stages.sizes import AttentionShape
from nybble_kernels.backend import Backend, SlotCache
from nybble_kernels.batch import Batch, make_batch
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape
from nybble_kernels.doctor.inputs import shuffled_tables
from nybble_kernels.doctor.timing import time_calls
from nybble_kernels.reference.backend import ReferenceBackend

_TABLE = (
    "One layer's op, by sequences x new tokens: us, and the share of the roofline, which is the longer of moving its "
    "state and activations and of multiplying at torch's 16-bit rate."
)


class _Op(NamedTuple):
    """An op with random inputs, which are the same on every back end."""

    new_call: Callable[[], Callable[[], Tensor]]  # each call has its own copy of the state
    nbytes: int  # that it must read and write
    flops: int  # of its products


def prepare(job: Job) -> None:
    """Check every op in every step that will be timed."""
    ops, reference = job.backend(), ReferenceBackend(job.device, kv_dtype=job.dtype)
    for (name, make), step in product(_OPS.items(), job.sizes.hybrid_steps):
        with job.attempt(f"{name}, {_name(step)}"):
            actual, expected = (make(job, backend, step).new_call()() for backend in (ops, reference))
            job.check_close(f"{name}, {_name(step)}", actual, expected, tolerance(job.dtype))


def measure(job: Job) -> None:
    """Time each in a CUDA graph, over more copies of the state than the cache holds."""
    ops = job.backend()
    for (name, make), step in product(_OPS.items(), job.sizes.hybrid_steps):
        with job.attempt(f"timing {name}, {_name(step)}"):
            op = make(job, ops, step)
            seconds = time_calls(job.device, [op.new_call() for _ in range(job.num_copies(op.nbytes))])
            share = max(op.nbytes / job.bandwidth, op.flops / job.flops_per_s) / seconds
            text = f"{seconds * 1e6:.1f}, {share:.0%}"
            job.figure(_TABLE, name, _name(step), text, seconds=seconds, roofline_share=share)
        job.release_memory()


def _name(step: AttentionShape) -> str:
    return f"{step.num_seqs} x {step.num_new}"


def _randn(job: Job, *shape: int, seed: int) -> Tensor:
    generator = torch.Generator(job.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=job.dtype, device=job.device)


def _batch(job: Job, step: AttentionShape) -> tuple[Batch, int]:
    """The step's batch, in which sequence s has slot s, and the blocks that it needs."""
    tables, num_blocks = shuffled_tables([step.context] * step.num_seqs)
    spans = [range(step.context - step.num_new, step.context)] * step.num_seqs
    return make_batch(spans, tables, device=job.device), num_blocks


def _recurrent(job: Job, ops: Backend[Any], step: AttentionShape, shape: ConvShape | DeltaShape, width: int) -> _Op:
    """Without drafts, the two back ends lay out a slot alike. `width` is that of the result."""
    batch, _ = _batch(job, step)
    x = _randn(job, batch.size.num_tokens, shape.input_width, seed=0)
    slots = _randn(job, step.num_seqs, shape.slot_size(0), seed=1).float()

    def new_call() -> Callable[[], Tensor]:
        return shape.bind(ops, x.clone(), SlotCache(slots=slots.clone(), max_drafts=0), batch)

    return _Op(new_call, nbytes=2 * slots.nbytes + x.nbytes + len(x) * width * x.itemsize, flops=0)


def _convolution(job: Job, ops: Backend[Any], step: AttentionShape) -> _Op:
    shape = job.sizes.convolution
    return _recurrent(job, ops, step, shape, shape.num_channels)


def _delta_rule(job: Job, ops: Backend[Any], step: AttentionShape) -> _Op:
    shape = job.sizes.delta_rule
    op = _recurrent(job, ops, step, shape, shape.num_value_heads * shape.value_dim)
    num_products = 3  # of each token with its state: two that read it, and the update
    return op._replace(flops=2 * num_products * step.num_seqs * step.num_new * shape.slot_size(0))


def _latent_attention(job: Job, ops: Backend[Any], step: AttentionShape) -> _Op:
    num_heads, latent_dim, rope_dim = job.sizes.latent_attention
    batch, num_blocks = _batch(job, step)
    cache = ops.new_latent_cache(num_blocks, latent_dim, rope_dim)
    for seed, pages in enumerate((cache.keys, cache.values)):  # which the two back ends lay out alike
        pages.copy_(_randn(job, *pages.shape, seed=seed))
    widths = [num_heads * latent_dim, num_heads * rope_dim, latent_dim, rope_dim]
    x = _randn(job, batch.size.num_tokens, sum(widths), seed=2)
    scale = (latent_dim + rope_dim) ** -0.5

    def new_call() -> Callable[[], Tensor]:
        own = replace(cache, keys=cache.keys.clone(), values=cache.values.clone())
        return partial(ops.latent_attention, *x.clone().split(widths, dim=1), own, batch, group=0, scale=scale)

    num_scores = num_heads * int((batch.positions + 1).sum())
    nbytes = cache.nbytes + x.nbytes + len(x) * widths[0] * x.itemsize
    return _Op(new_call, nbytes, flops=2 * num_scores * (2 * latent_dim + rope_dim))


_OPS = {"convolution": _convolution, "delta rule": _delta_rule, "latent attention": _latent_attention}
