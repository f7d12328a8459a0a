"""Turns compute settings into a back end on this machine. A slower path than expected is never silent."""

import importlib.util
import logging
import os
from typing import Any

import torch

from nybble_kernels.backend import Backend, BackendSettings
from nybble_kernels.cache import NoCacheError
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.native import has_dot_instructions
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.config import stated_dtype
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig, Device, Dtype
from nybble_model.errors import NybbleError, first_line
from nybble_model.gpus import check_capability, check_responds, refuse_unusable_gpu
from nybble_model.host import usable_cpus
from nybble_model.out_of_memory import failed_allocation

log = logging.getLogger(__name__)


def pick_device(choice: Device) -> torch.device:
    """The device that --device means on this machine."""
    if not _use_gpu(choice):
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    check_responds(device)
    return device


def _use_gpu(choice: Device) -> bool:
    if choice == "cpu":
        return False
    if torch.cuda.is_available():
        return True
    refuse_unusable_gpu()
    if choice == "cuda":
        raise NybbleError(
            f"--device cuda was asked for, but torch {torch.__version__} sees no GPU.",
            "Install a CUDA build of torch and check the driver, or pass --device cpu.",
        )
    return False


def pick_dtype(choice: Dtype, checkpoint: Checkpoint, *, sixteen_bit: bool) -> torch.dtype:
    """The KV cache's type. `sixteen_bit`: the activations have it too, as on a GPU."""
    if sixteen_bit and checkpoint.spec.overflows_float16:
        if choice == "float16":
            cause = f"The activations of {checkpoint.config['model_type']} models overflow --dtype float16."
            raise NybbleError(cause, "Use --dtype bfloat16, or leave it out.")
        if choice == "auto":
            return torch.bfloat16
    if choice != "auto":
        dtype: torch.dtype = getattr(torch, choice)
        return dtype
    if not sixteen_bit:
        return torch.float32 if checkpoint.spec.fragile_keys else torch.float16
    if checkpoint.spec.fragile_keys:
        return torch.float16  # bf16 would spoil its attention in silence, whereas an overflow fails the request
    # fp16 is the more precise, but the arithmetic of a model trained in bf16 can overflow it.
    return torch.bfloat16 if stated_dtype(checkpoint.config) == "bfloat16" else torch.float16


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed, on the host or on a GPU."""
    return failed_allocation(error) is not None


def count_gpus(config: ComputeConfig) -> int:
    """How many GPUs these settings may use. It takes no memory on any of them."""
    if config.backend == "cpu" and config.device == "cuda":
        raise NybbleError("--backend cpu cannot run on --device cuda.", "Leave out one of the two.")
    return torch.cuda.device_count() if config.backend != "cpu" and _use_gpu(config.device) else 0


def make_backend(
    config: ComputeConfig, checkpoint: Checkpoint, gpu: int | None, *, num_local_ranks: int = 1
) -> Backend[Any]:
    """A back end on the GPU with that index, or on the CPU. Also sets torch's device, precision and threads."""
    on_gpu = gpu is not None
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    backend_class = _find_class(config, device)
    if on_gpu:
        check_responds(device)
        torch.cuda.set_device(device)
        # cuBLAS may otherwise add the splits of a product in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    sixteen_bit = on_gpu or not backend_class.supports_float32
    float_dtype = pick_dtype(config.dtype, checkpoint, sixteen_bit=sixteen_bit)
    has_int8_cache = config.kv_cache_dtype == "int8"
    if has_int8_cache and config.dtype != "auto" and not sixteen_bit:
        raise NybbleError("On a CPU, --dtype and --kv-cache-dtype both set the KV cache's type.", "Leave out one.")
    if has_int8_cache and checkpoint.spec.fragile_keys and sixteen_bit:  # a CPU measures the model itself instead
        cause = "This family's attention is sensitive to rounding, and an 8-bit KV cache spoils its answers."
        raise NybbleError(cause, "Leave out --kv-cache-dtype.")
    if config.activations == "auto":
        int8_activations = backend_class.supports_int8_activations and not on_gpu
    else:
        int8_activations = config.activations == "int8"

    num_threads = config.threads or max(1, usable_cpus() // num_local_ranks)
    settings = BackendSettings(
        device=device,
        dtype=float_dtype if sixteen_bit else torch.float32,
        kv_dtype=torch.int8 if has_int8_cache else float_dtype,
        int8_activations=int8_activations,
        num_threads=num_threads,
        enforce_eager=config.enforce_eager,
    )
    ops = _create(backend_class, settings)
    torch.set_num_threads(1 if ops.has_thread_pool else num_threads)
    log.info("Back end: %s (%s), %d threads, %s activations.", ops.name, ops.detail, num_threads, ops.activation_type)
    if config.enforce_eager and not ops.has_decode_graphs:
        log.info("--enforce-eager changes nothing: the %s back end has no CUDA graphs.", ops.name)
    return ops


def cpu_backend(num_threads: int, kv_dtype: torch.dtype, int8: bool) -> Backend[Any]:
    """The native CPU back end, with 8-bit activations if `int8`."""
    settings = BackendSettings(
        device=torch.device("cpu"),
        dtype=torch.float32,
        kv_dtype=kv_dtype,
        int8_activations=int8,
        num_threads=num_threads,
    )
    return _create(_cpu_class(), settings)


def triton_backend(device: torch.device, dtype: torch.dtype, int8: bool) -> Backend[Any]:
    """The Triton back end, with activations and KV cache in `dtype`."""
    settings = BackendSettings(device=device, dtype=dtype, kv_dtype=dtype, int8_activations=int8, num_threads=1)
    return _create(_triton_class(device), settings)


def _find_class(config: ComputeConfig, device: torch.device) -> type[Backend[Any]]:
    """What --backend names. From here on, only the class's capabilities count."""
    match config.backend:
        case "reference":
            return ReferenceBackend
        case "triton":
            return _triton_class(device)
        case "cpu":
            return _cpu_class()
        case "auto":
            return _triton_class(device) if device.type == "cuda" else _cpu_class()


def _cpu_class() -> type[Backend[Any]]:
    try:
        is_fast = has_dot_instructions()
    except ImportError as error:
        raise NybbleError(
            f"The native CPU kernels are not built ({first_line(error)}).",
            "Install nybble with pip, which builds them, or pass --backend reference.",
        ) from None
    if not is_fast:
        log.warning("This CPU has no AVX2, AVX-512 or Arm dot products, so the slower portable kernels will run.")
    return CpuBackend


def _triton_class(device: torch.device) -> type[Backend[Any]]:
    if importlib.util.find_spec("triton") is None:
        raise NybbleError("The GPU kernels need Triton.", "Install nybble on Linux, or pass --backend reference.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise NybbleError("--backend triton needs a GPU.", "Use --backend cpu, or set TRITON_INTERPRET=1 for a test.")
    if device.type == "cuda":
        check_capability(device)
    from nybble_kernels.triton.backend import TritonBackend

    return TritonBackend


def _create(backend_class: type[Backend[Any]], settings: BackendSettings) -> Backend[Any]:
    """Refuses settings that are beyond the class's capabilities."""
    name = backend_class.name
    if settings.int8_activations and not backend_class.supports_int8_activations:
        raise NybbleError(f"The {name} back end has no 8-bit activations.", "Leave out --activations.")
    if settings.dtype == torch.float32 and not backend_class.supports_float32:
        raise NybbleError(f"The {name} back end computes in 16 bits.", "Use --dtype float16 or bfloat16.")
    try:
        return backend_class.create(settings)
    except NoCacheError as error:
        raise NybbleError(error.cause, error.remedy) from None
