"""Tells whether a GPU can be used, and if not, why."""

import os
import subprocess
from pathlib import Path

import torch

from nybble_model.errors import NybbleError, first_line

_LEAST_CAPABILITY = (8, 0)  # the kernels need bf16 tensor cores and asynchronous copies
_DEVICE_FILES = Path("/dev")
_QUERY_TIMEOUT_S = 10


def refuse_unusable_gpu() -> None:
    """For when torch finds no GPU: raise NybbleError if this process has been given one all the same."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return
    gpu = _visible_gpu()
    if gpu is None:
        return
    cause = f"This machine has {gpu}, but torch {torch.__version__} cannot use it"
    if torch.version.cuda is None:
        raise NybbleError(
            f"{cause}: it was built without CUDA.", "Install a CUDA build of torch, or pass --device cpu."
        )
    raise NybbleError(
        f"{cause}: it needs a working driver for CUDA {torch.version.cuda}.",
        "Update the driver (CUDA 12 needs 525, and CUDA 13 needs 580), install a build of torch for an older CUDA, "
        "check CUDA_VISIBLE_DEVICES, or pass --device cpu.",
    )


def _visible_gpu() -> str | None:
    """A GPU in words. nvidia-smi is missing from some containers and fails on a broken driver; WSL lacks the files."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=_QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        lines = ""
    if lines.strip():
        return f"a GPU ({lines.strip().splitlines()[0].replace(', ', ', driver ')})"
    files = sorted(_DEVICE_FILES.glob("nvidia[0-9]*"))
    return f"a GPU ({files[0]})" if files else None


def runs_triton_kernels(device: torch.device) -> bool:
    """Whether a GPU is recent enough for the Triton kernels."""
    return torch.cuda.get_device_capability(device) >= _LEAST_CAPABILITY


def check_capability(device: torch.device) -> None:
    """Refuse a GPU that is too old for the Triton kernels."""
    if not runs_triton_kernels(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise NybbleError(
            f"{torch.cuda.get_device_name(device)} ({device}) has compute capability {major}.{minor}, "
            "and the GPU kernels need 8.0 or more (A100, RTX 30 or newer).",
            "Choose a newer GPU with CUDA_VISIBLE_DEVICES, or use the CPU (--device cpu).",
        )


def check_responds(device: torch.device) -> None:
    """Refuse a GPU on which torch cannot run a kernel: it is full, reserved, or unknown to this build of torch."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise NybbleError(
            f"torch {torch.__version__} cannot run on {torch.cuda.get_device_name(device)} ({first_line(error)}).",
            "Stop the programs that hold it, install a build of torch that supports it, "
            "choose another GPU with CUDA_VISIBLE_DEVICES, or pass --device cpu.",
        ) from None
