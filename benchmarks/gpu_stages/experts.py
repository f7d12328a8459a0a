"""Stage: a layer of experts, from its router to its weighted sum, against the roofline."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_stages.job import Job
from gpu_stages.matmul import format_name
from nybble_kernels.backend import Backend
from nybble_kernels.batch import make_batch
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.doctor.timing import time_calls
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.routing import Routing, split_routes
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import DenseWeight

_TABLE = (
    "A layer's experts in the {} model, by tokens: us, and the share of the roofline, which is the longer of reading "
    "the chosen experts and of multiplying at torch's 16-bit rate."
)
_CHECKED_ROWS = 32  # the reference is slow
_DEPTH_FACTOR = 4  # three products and an activation, each rounded
_MAX_COPIES = 4  # of the layer. Each call has other tokens, and so reads other experts of its copy.


class _Layer:
    """Random experts with the sizes of the mixture's, called as a decoder calls them."""

    def __init__(self, job: Job, ops: Backend[Any], weight_format: WeightFormat) -> None:
        config = job.sizes.mixture
        self.width, inner, self._count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
        self._ops = ops
        self._routing = Routing(scoring="softmax", top_k=config["num_experts_per_tok"], normalize=True)
        self._router = ops.load(DenseWeight(torch.randn(self._count, self.width) * self.width**-0.5))
        self._projections = []
        for seed, (num_outputs, num_inputs) in enumerate([(inner, self.width)] * 2 + [(self.width, inner)]):
            weight = random_weight(weight_format, (self._count * num_outputs, num_inputs), job.device, seed)
            self._projections.append(ops.load_experts(weight, None, self._count))
        self.flops_per_token = 2 * self._routing.top_k * 3 * inner * self.width

    def route(self, x: Tensor) -> Tensor:
        return self._ops.route(self._ops.linear(x, self._router, float32=True), self._routing)

    def mix(self, x: Tensor, routes: Tensor) -> Tensor:
        ops, (gate, up, down) = self._ops, self._projections
        inner = ops.activate(ops.expert_linear(x, gate, routes), "silu", ops.expert_linear(x, up, routes))
        return ops.combine(ops.expert_linear(inner, down, routes), routes)

    def chosen_bytes(self, x: Tensor) -> int:
        """The size of the experts that those tokens choose."""
        num_chosen = len(split_routes(self.route(x))[0].unique())
        return sum(experts.nbytes for experts in self._projections) * num_chosen // self._count

    def fused(self, x: Tensor) -> Callable[[], Tensor]:
        """A function that launches the layer as a captured step does."""
        assert isinstance(self._ops, TritonBackend)
        batch = replace(make_batch([range(1)] * len(x), [[0]] * len(x), device=x.device), hidden=x)
        op_list = self._ops.record(lambda batch: self.mix(batch.hidden, self.route(batch.hidden)), batch)
        return partial(self._ops.replay, fuse_for_gpu(op_list), batch)


def prepare(job: Job) -> None:
    """Check every format at every size that will be timed."""
    for weight_format in job.share(job.sizes.expert_formats):
        with job.attempt(format_name(weight_format)):
            _check(job, weight_format)
        job.release_memory()


def measure(job: Job) -> None:
    """Time the layer in a CUDA graph, over enough calls that the cache holds none of the weights that one reads."""
    for weight_format in job.sizes.expert_formats:
        with job.attempt(f"timing {format_name(weight_format)}"):
            _time(job, weight_format)
        job.release_memory()


def _check(job: Job, weight_format: WeightFormat) -> None:
    """The reference is given our routes, since a last bit may choose between two experts. `kernels` checks routing."""
    layer, exact = (_Layer(job, ops, weight_format) for ops in (job.backend(), ReferenceBackend(job.device)))
    for num_tokens in job.sizes.expert_tokens:
        x = torch.randn(num_tokens, layer.width, dtype=job.dtype, device=job.device)
        rows = torch.linspace(0, num_tokens - 1, min(num_tokens, _CHECKED_ROWS), device=job.device).long()
        expected = exact.mix(x[rows], layer.route(x)[rows])
        name = f"{format_name(weight_format)}, {num_tokens} tokens"
        job.check_close(name, layer.fused(x)()[rows], expected, _DEPTH_FACTOR * tolerance(job.dtype))


def _time(job: Job, weight_format: WeightFormat) -> None:
    copies = [_Layer(job, job.backend(), weight_format) for _ in range(1 if job.is_rehearsal else _MAX_COPIES)]
    layer = copies[0]
    for num_tokens in job.sizes.expert_tokens:
        new_input = partial(torch.randn, num_tokens, layer.width, dtype=job.dtype, device=job.device)
        num_rounds = ceil_div(job.num_copies(layer.chosen_bytes(new_input())), len(copies))
        steps = [(copy, new_input()) for copy in copies * num_rounds]
        nbytes = sum(copy.chosen_bytes(x) for copy, x in steps) / len(steps)
        seconds = time_calls(job.device, [copy.fused(x) for copy, x in steps])
        share = max(nbytes / job.bandwidth, num_tokens * layer.flops_per_token / job.flops_per_s) / seconds
        job.figure(
            _TABLE.format(job.sizes.mixture_name),
            format_name(weight_format),
            str(num_tokens),
            f"{seconds * 1e6:.0f}, {share:.0%}",
            seconds=seconds,
            chosen_bytes=nbytes,
            roofline_share=share,
        )
