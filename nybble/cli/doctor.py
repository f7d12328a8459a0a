"""`nybble doctor`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from nybble.cli.flags import with_flags
from nybble_model import compute
from nybble_model.errors import NybbleError, first_line
from nybble_model.settings import settings_of

if TYPE_CHECKING:
    from nybble_kernels.backend import Backend
    from nybble_kernels.doctor.checks import Result

BackendName = Literal["auto", "triton", "cpu"]


@with_flags(*settings_of(compute.ComputeConfig, "threads"))
def doctor(
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    tune: Annotated[bool, Option("--tune", help="First find and save the best tile settings for each GPU.")] = False,
    device: Annotated[compute.Device, Option(help="auto: every GPU, and the CPU.")] = "auto",
    backend: Annotated[BackendName, Option(help="auto: triton on each GPU, and cpu.")] = "auto",
    **settings: Any,
) -> None:
    """Check every kernel against its reference on this machine's devices, and time it."""
    from nybble_model.host import usable_cpus

    threads = settings["threads"]
    num_threads = threads or usable_cpus()
    backends = _local_backends(device, backend, num_threads)
    if threads and all(ops.name != "cpu" for ops in backends):
        raise NybbleError("--threads is for the cpu back end, which these flags leave out.", "Leave out --threads.")
    tuned = _tune(backends) if tune else []
    reports = [_examine(ops, num_threads, show=not as_json) for ops in backends]
    passes = [row["passed"] for report in reports for row in report["results"]]
    if as_json:
        print(json.dumps({"passed": all(passes), "tuned": tuned, "backends": reports}, indent=2))
    else:
        print(*(f"Saved tile settings to {path}\n" for path in tuned), sep="", end="")
        print(f"All {len(passes)} checks passed." if all(passes) else f"{passes.count(False)} of {len(passes)} FAILED.")
    if not all(passes):
        raise Exit(1)


def _local_backends(device: compute.Device, backend: BackendName, num_threads: int) -> list["Backend[Any]"]:
    import torch

    from nybble_model.backends import count_gpus, cpu_backend, triton_backend

    num_gpus = count_gpus(compute.ComputeConfig(device=device, backend=backend))
    places = [torch.device("cuda", index) for index in range(num_gpus)]
    if backend == "triton" and not places:
        places = [torch.device("cpu")]  # for the interpreter
    backends = [triton_backend(place, dtype, False) for place in places for dtype in (torch.float16, torch.bfloat16)]
    if backend != "triton" and device != "cuda":
        backends += [cpu_backend(num_threads, torch.float16, int8) for int8 in (True, False)]
    return backends


def _tune(backends: list["Backend[Any]"]) -> list[str]:
    if all(ops.name != "triton" or ops.detail == "interpreter" for ops in backends):
        raise NybbleError("--tune times the Triton kernels, which needs a GPU.", "Use a GPU, or leave out --tune.")
    from nybble_kernels.doctor.shapes import four_bit_weights
    from nybble_kernels.triton.backend import TritonBackend
    from nybble_kernels.triton.tuning import tune

    cards = {(ops.detail, ops.dtype): ops for ops in backends if isinstance(ops, TritonBackend)}  # one of each model
    return sorted({str(tune(ops, four_bit_weights(), partial(print, file=sys.stderr))) for ops in cards.values()})


def _examine(ops: "Backend[Any]", num_threads: int, *, show: bool) -> dict[str, Any]:
    import torch

    from nybble_kernels.doctor.checks import check_backend
    from nybble_kernels.doctor.timing import memory_bandwidth

    interpreted = ops.detail == "interpreter"
    width = 128 if interpreted else 2048 if ops.name == "cpu" else 8192
    torch.set_num_threads(num_threads)
    try:
        bandwidth = None if interpreted else memory_bandwidth(ops.device)
    except RuntimeError as error:
        cause = f"Cannot measure the memory bandwidth of {ops.device} ({first_line(error)})."
        raise NybbleError(cause, "Check the driver, and stop other programs that use the device.") from None
    if ops.name == "cpu":
        torch.set_num_threads(1)  # torch's pool would fight the native one
    activations = "int8" if ops.int8_activations else str(ops.dtype).removeprefix("torch.")
    if show:
        threads = f", {num_threads} threads" if ops.name == "cpu" else ""
        memory = f", memory at {bandwidth / 1e9:.1f} GB/s" if bandwidth else ""
        print(f"{ops.device}: {ops.name} back end ({ops.detail}), {activations} activations{threads}{memory}")
        print(f"{f'Op, {width} wide':30}{'Tokens':>6}{'Error':>9}{'Limit':>9}{'Time, us':>10}{'Bandwidth':>11}")
    results = []
    for result in check_backend(ops, width=width, bandwidth=bandwidth):
        results.append({**asdict(result), "passed": result.failure is None})
        if show:
            print(_row(result), flush=True)
    if show:
        print()
    return {
        "device": str(ops.device),
        "backend": ops.name,
        "detail": ops.detail,
        "activations": activations,
        "threads": num_threads if ops.name == "cpu" else None,
        "width": width,
        "bandwidth_bytes_per_s": bandwidth,
        "results": results,
    }


def _row(result: "Result") -> str:
    cells = [
        (result.error, ".1e", 9),
        (result.tolerance, ".1e", 9),
        (result.seconds and result.seconds * 1e6, ".1f", 10),
        (result.bandwidth_share, ".0%", 11),
    ]
    figures = "".join(("-" if value is None else format(value, spec)).rjust(width) for value, spec, width in cells)
    return f"{result.op:30}{result.num_tokens:6}{figures}  {f'FAILED: {result.failure}' if result.failure else 'ok'}"
