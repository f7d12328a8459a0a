"""Compares a back end with the reference, case by case."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.doctor.case import Call, Case, Ops
from nybble_kernels.doctor.cases import cases
from nybble_kernels.doctor.timing import num_copies, time_on_host, time_ops
from nybble_kernels.reference.backend import ReferenceBackend

_NUM_REPEATS = 8  # in one capture, so that its launch is a small part of the time


@dataclass(slots=True, kw_only=True)
class Result:
    """One row of the doctor's table. The fields are the keys of its JSON."""

    op: str
    num_tokens: int
    error: float | None = None
    tolerance: float | None = None
    failure: str | None = None  # None is a pass
    seconds: float | None = None
    bandwidth_share: float | None = None


def scaled_error(actual: Tensor, expected: Tensor) -> float:
    """The largest |error| / (|expected| + RMS of the expected row). For tokens, the share that differ.

    Rounding a result errs in proportion to the first term, and rounding inside a sum to the second.
    """
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.is_floating_point():
        return (actual != expected).float().mean().item()
    scale = expected.abs() + expected.square().mean(1, keepdim=True).sqrt()
    return ((actual.float() - expected).abs() / scale.clamp_min(1e-30)).max().item()


def tolerance(dtype: torch.dtype) -> float:
    """The bound on `scaled_error` for a result of this type.

    A 16-bit kernel may round each term of a sum a few times, by up to eps / 2 each. Those errors are
    independent, so the sum is off by about eps / 2 of the RMS, and the worst of a million sums by 3 eps.
    In fp32 only the order of the terms differs, which costs up to sqrt(K) eps: 1e-5 at K = 8192.
    """
    return max(8 * torch.finfo(dtype).eps, 1e-4) if dtype.is_floating_point else 0.0


def model_width(ops: Ops) -> int:
    """The hidden size to check at: as near to a real model's as the back end can compute in seconds."""
    if ops.is_emulated:
        return 128
    return 2048 if ops.device.type == "cpu" else 8192


def check_backend(ops: Ops, *, width: int, bandwidth: float | None) -> Iterator[Result]:
    """Check every op. Those that pass are also timed if the device's `bandwidth`, in bytes a second, is given."""
    for case in cases(width):
        yield check_case(ops, case, bandwidth=bandwidth)


def check_case(ops: Ops, case: Case, *, bandwidth: float | None) -> Result:
    """One row of `check_backend`. A kernel that raises is a failure in the result."""
    reference = ReferenceBackend(ops.device, kv_dtype=ops.kv_dtype, int8_activations=ops.int8_activations)
    result = Result(op=case.name, num_tokens=case.num_tokens)
    try:
        call = case.bind(ops, case.num_tokens)
        expected = case.bind(reference, case.num_tokens).run()
        actual = call.run()
        if case.comparable is not None:
            actual, expected = case.comparable(actual), case.comparable(expected)
        _compare(result, actual, expected, _exactness(ops, case))
        if result.failure is None and bandwidth:
            result.seconds = _time(case, ops, call)
            if call.read_bytes is not None:
                result.bandwidth_share = call.read_bytes / result.seconds / bandwidth
    except Exception as exception:  # compilers and drivers raise many kinds
        result.failure = summarize(exception)
    return result


def _exactness(ops: Ops, case: Case) -> torch.dtype:
    """The type whose rounding the case's result may show."""
    if case.is_float32:
        return torch.float32
    return ops.kv_dtype if case.rounds_to_kv_dtype else ops.dtype


def _compare(result: Result, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Fills in the error, the tolerance and any failure."""
    error = scaled_error(actual, expected)
    result.tolerance = tolerance(dtype if actual.is_floating_point() else actual.dtype)
    if not math.isfinite(error):
        result.failure = "NaN or infinity"
        return
    result.error = error
    if error > result.tolerance:
        result.failure = "differs from the reference"


def summarize(exception: Exception) -> str:
    """Both ends of the message: Triton quotes the kernel's source first and gives the cause last, CUDA the opposite."""
    first, *rest = str(exception).strip().splitlines() or [""]
    ending = f" ... {rest[-1]}" if rest else ""
    return f"{type(exception).__name__}: {first}{ending}"


def _time(case: Case, ops: Ops, call: Call) -> float:
    if case.waits:
        return time_on_host(call.run)
    if call.read_bytes is None:
        return time_ops(ops, [call.run] * _NUM_REPEATS, case.num_tokens)
    copies = [case.bind(ops, case.num_tokens).run for _ in range(num_copies(ops.device, call.read_bytes))]
    return time_ops(ops, copies, case.num_tokens)
