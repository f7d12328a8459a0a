"""`nybble doctor`."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from typer import Exit

from nybble.cli.flags import JsonOption, with_flags
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, first_line
from nybble_model.settings import build_config, check_settings, setting, settings_of

if TYPE_CHECKING:
    from nybble_kernels.backend import Backend
    from nybble_kernels.doctor.checks import Result


@dataclass(frozen=True, slots=True, kw_only=True)
class DoctorConfig:
    """The settings of `doctor` that `serve` does not have."""

    tune: bool = setting(False, "First find and save the best tile settings for each GPU.")

    def __post_init__(self) -> None:
        check_settings(self)


# Here auto means all of them and not the best, and the reference back end is what the others are checked against.
_DEVICE, _BACKEND, _THREADS = settings_of(ComputeConfig, "device", "backend", "threads")
_COMPUTE_SETTINGS = [
    replace(_DEVICE, help="auto: every GPU, and the CPU."),
    replace(_BACKEND, help="auto: triton on each GPU, and cpu.", type=Literal["auto", "triton", "cpu"]),
    _THREADS,
]


@with_flags(*settings_of(DoctorConfig), *_COMPUTE_SETTINGS)
def doctor(as_json: JsonOption = False, **settings: Any) -> None:
    """Check every kernel against its reference on this machine's devices, and time it."""
    from nybble_model.host import usable_cpus

    config = build_config(DoctorConfig, settings)
    compute = build_config(ComputeConfig, settings)
    num_threads = compute.threads or usable_cpus()
    backends = _local_backends(compute, num_threads)
    if compute.threads and not _includes_cpu(compute):
        raise NybbleError("--threads is for the cpu back end, which these flags leave out.", "Leave out --threads.")

    tuned_paths = _tune(backends) if config.tune else []
    reports = [_examine(ops, num_threads, show=not as_json) for ops in backends]
    results = [result for report in reports for result in report["results"]]
    failures = [result for result in results if not result["passed"]]
    if as_json:
        print(json.dumps({"passed": not failures, "tuned": tuned_paths, "backends": reports}, indent=2))
    else:
        for path in tuned_paths:
            print(f"Saved tile settings to {path}")
        print(f"{len(failures)} of {len(results)} FAILED." if failures else f"All {len(results)} checks passed.")
    if failures:
        raise Exit(1)


def _includes_cpu(compute: ComputeConfig) -> bool:
    return compute.backend != "triton" and compute.device != "cuda"


def _local_backends(compute: ComputeConfig, num_threads: int) -> list["Backend[Any]"]:
    """A back end for each device that the settings allow and each type of activations."""
    import torch

    from nybble_model.backends import count_gpus, cpu_backend, triton_backend

    triton_devices = [torch.device("cuda", index) for index in range(count_gpus(compute))]
    if compute.backend == "triton" and not triton_devices:
        triton_devices = [torch.device("cpu")]  # for the interpreter
    backends = []
    for device in triton_devices:
        backends += [triton_backend(device, dtype, False) for dtype in (torch.float16, torch.bfloat16)]
    if _includes_cpu(compute):
        backends += [cpu_backend(num_threads, torch.float16, int8) for int8 in (True, False)]
    return backends


def _tune(backends: list["Backend[Any]"]) -> list[str]:
    """Tune the tiles once for each model of GPU. Returns the files that were written."""
    if not any(ops.is_tunable for ops in backends):
        raise NybbleError("--tune times the Triton kernels, which needs a GPU.", "Use a GPU, or leave out --tune.")
    from nybble_kernels.doctor.shapes import four_bit_weights
    from nybble_kernels.doctor.tuning import tune
    from nybble_kernels.triton.backend import TritonBackend

    distinct = {ops.detail: ops for ops in backends if isinstance(ops, TritonBackend)}
    show_progress = partial(print, file=sys.stderr)
    paths = {str(tune(ops, four_bit_weights(ops.device), show_progress)) for ops in distinct.values()}
    return sorted(paths)


def _examine(ops: "Backend[Any]", num_threads: int, *, show: bool) -> dict[str, Any]:
    """Check one back end and return its report. With `show`, print each result as it comes."""
    import torch

    from nybble_kernels.doctor.checks import check_backend, model_width

    width = model_width(ops)
    torch.set_num_threads(num_threads)
    bandwidth = None if ops.is_emulated else _measure_bandwidth(ops)
    if ops.has_thread_pool:
        torch.set_num_threads(1)  # torch's pool would fight the native one

    results: list[dict[str, Any]] = []
    report = {
        "device": str(ops.device),
        "backend": ops.name,
        "detail": ops.detail,
        "activations": ops.activation_type,
        "threads": num_threads if ops.has_thread_pool else None,
        "width": width,
        "bandwidth_bytes_per_s": bandwidth,
        "results": results,
    }
    if show:
        print(_heading(report))
    for result in check_backend(ops, width=width, bandwidth=bandwidth):
        results.append({**asdict(result), "passed": result.failure is None})
        if show:
            print(_row(result), flush=True)
    if show:
        print()
    return report


def _measure_bandwidth(ops: "Backend[Any]") -> float:
    from nybble_kernels.doctor.roofline import memory_bandwidth

    try:
        return memory_bandwidth(ops.device)
    except RuntimeError as error:
        cause = f"Cannot measure the memory bandwidth of {ops.device} ({first_line(error)})."
        raise NybbleError(cause, "Check the driver, and stop other programs that use the device.") from None


def _heading(report: dict[str, Any]) -> str:
    title = "{device}: {backend} back end ({detail}), {activations} activations".format(**report)
    if report["threads"]:
        title += f", {report['threads']} threads"
    if report["bandwidth_bytes_per_s"]:
        title += f", memory at {report['bandwidth_bytes_per_s'] / 1e9:.1f} GB/s"
    op_column = f"Op, {report['width']} wide"
    return f"{title}\n{op_column:30}{'Tokens':>6}{'Error':>9}{'Limit':>9}{'Time, us':>10}{'Bandwidth':>11}"


def _row(result: "Result") -> str:
    microseconds = None if result.seconds is None else result.seconds * 1e6
    error = _cell(result.error, ".1e")
    limit = _cell(result.tolerance, ".1e")
    time = _cell(microseconds, ".1f")
    bandwidth = _cell(result.bandwidth_share, ".0%")
    verdict = f"FAILED: {result.failure}" if result.failure else "ok"
    return f"{result.op:30}{result.num_tokens:6}{error:>9}{limit:>9}{time:>10}{bandwidth:>11}  {verdict}"


def _cell(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
