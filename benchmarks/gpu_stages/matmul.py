"""Stage: packed matmuls beside torch's 16-bit and 4-bit ones, at the shapes of real layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gpu_stages.job import Job
from nybble_kernels.backend import Backend
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.doctor.shapes import PLAIN
from nybble_kernels.doctor.timing import time_calls
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import AffineWeight, Weight

Shape = tuple[int, int]
Matmul = Callable[[Tensor], Tensor]
Times = dict[int, float]  # seconds, by the number of tokens

_TABLE = (
    "Speed-up over torch's 16-bit matmul, by tokens, for a layer's four matmuls together or for one of N x K. "
    "4/128 is 4 bits in groups of 128. H100 targets: 2.2 up to 16 tokens, 0.9 from 512."
)
_MEMORY_BOUND_TOKENS = 128  # larger steps are bound by arithmetic, so they cycle through fewer copies


@dataclass(frozen=True, slots=True)
class Contender:
    """A matmul to check and to time."""

    name: str
    weight_format: WeightFormat
    dtype: torch.dtype
    load: Callable[[Weight], Matmul]  # each call makes a copy of the weight
    is_on_every_model: bool = False


def int4pack(weight: AffineWeight) -> Matmul:
    """`torch._weight_int4pack_mm` with that weight, as w = (code - 8) * scale + offset. On a GPU it takes only bf16."""
    codes, scales = weight.unpack(), weight.scales.float()
    offsets = scales * (8 - weight.zeros.float())
    groups = torch.stack([scales.T, offsets.T], dim=2).to(torch.bfloat16).contiguous()  # [G, N, 2]
    if codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 8)
        multiply = torch._weight_int4pack_mm_for_cpu
    else:  # two codes a byte, the first in the high half; 8 inner tiles give the widest loads
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
        multiply = torch._weight_int4pack_mm
    group_size = weight.group_size
    return lambda x: multiply(x, packed, group_size, groups)


def prepare(job: Job) -> None:
    """Check every contender at every size that will be timed."""
    for contender in job.share(_contenders(job, job.backend())):
        for model in _models(job, contender):
            for shape in job.sizes.models[model].linears():
                with job.attempt(f"{contender.name}, {_shape_name(shape)}"):
                    _check(job, contender, shape)
                torch.cuda.empty_cache()  # the other stages share the card


def measure(job: Job) -> None:
    """Time each contender's matmuls in a CUDA graph, over more copies of the weight than the cache holds."""
    contenders = _contenders(job, job.backend())
    for model, model_shape in job.sizes.models.items():
        shapes = model_shape.linears()
        dense = [_time_dense(job, shape) for shape in shapes]
        for contender in contenders:
            if model not in _models(job, contender):
                continue
            with job.attempt(f"timing {contender.name}, {model}"):
                own = [_time_contender(job, contender, shape) for shape in shapes]
                nbytes = [contender.weight_format.nbytes(shape) for shape in shapes]
                _show(job, f"{contender.name}, {model} layer", dense, own, sum(nbytes))
                if contender is contenders[0]:
                    for index, shape in enumerate(shapes):
                        _show(job, f"- {_shape_name(shape)}", [dense[index]], [own[index]], nbytes[index])


def _contenders(job: Job, ops: Backend[Any]) -> list[Contender]:
    def load(weight: Weight) -> Matmul:
        return partial(ops.linear, layer=ops.load(weight))

    formats = job.sizes.matmul_formats
    ours = [Contender(format_name(each), each, ops.dtype, load, each == formats[0]) for each in formats]
    return [*ours, Contender("torch's int4", PLAIN, torch.bfloat16, int4pack)]


def _models(job: Job, contender: Contender) -> list[str]:
    return list(job.sizes.models) if contender.is_on_every_model else [job.sizes.main_name]


def format_name(weight_format: WeightFormat) -> str:
    """A short name for a table's row, such as "4/128 with zeros"."""
    name = f"{weight_format.bits // weight_format.weights_per_code}/{weight_format.group_size}"
    if weight_format.type != "affine":
        return f"{name} {weight_format.type}"
    return f"{name} with zeros" if weight_format.has_zeros else name


def _shape_name(shape: Shape) -> str:
    return f"{shape[0]} x {shape[1]}"


def _check(job: Job, contender: Contender, shape: Shape) -> None:
    weight = random_weight(contender.weight_format, shape, job.device)
    matmul, exact = contender.load(weight), weight.dequantize()
    for num_tokens in job.sizes.matmul_tokens:
        x = torch.randn(num_tokens, shape[1], dtype=contender.dtype, device=job.device)
        rows = torch.linspace(0, num_tokens - 1, min(num_tokens, 200), device=job.device).long()  # fp32 is slow
        name = f"{contender.name}, {_shape_name(shape)}, {num_tokens} tokens"
        job.check_close(name, matmul(x)[rows], x[rows].float() @ exact.T, tolerance(x.dtype))


def _time_dense(job: Job, shape: Shape) -> Times:
    values = torch.randn(shape, dtype=job.dtype, device=job.device) * shape[1] ** -0.5
    copies = [partial(linear, weight=values.clone()) for _ in range(job.num_copies(values.nbytes))]
    return _time(job, "dense", copies, shape, job.dtype)


def _time_contender(job: Job, contender: Contender, shape: Shape) -> Times:
    weight = random_weight(contender.weight_format, shape, job.device)
    copies = [contender.load(weight) for _ in range(job.num_copies(weight.nbytes))]
    return _time(job, contender.name, copies, shape, contender.dtype)


def _time(job: Job, name: str, copies: list[Matmul], shape: Shape, dtype: torch.dtype) -> Times:
    times = {}
    for num_tokens in job.sizes.matmul_tokens:
        x = torch.randn(num_tokens, shape[1], dtype=dtype, device=job.device)
        count = max(2, len(copies) * _MEMORY_BOUND_TOKENS // num_tokens)
        times[num_tokens] = time_calls(job.device, [partial(matmul, x) for matmul in copies[:count]])
    job.record("detail", matmul=name, shape=shape, seconds_by_tokens=times)
    return times


def _show(job: Job, row: str, dense: list[Times], own: list[Times], nbytes: int) -> None:
    """Add a row for some matmuls together."""
    totals = {count: sum(times[count] for times in own) for count in job.sizes.matmul_tokens}
    for num_tokens, seconds in totals.items():
        speed_up = sum(times[num_tokens] for times in dense) / seconds
        job.figure(_TABLE, row, str(num_tokens), f"{speed_up:.2f}", speed_up=speed_up, seconds=seconds)
    job.figure(_TABLE, row, "1: us, bandwidth", f"{totals[1] * 1e6:.1f}, {nbytes / totals[1] / job.bandwidth:.0%}")
