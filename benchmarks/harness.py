"""The flags and the back end of a benchmark. Importing this makes a plain checkout's packages importable."""

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "model"))

from nybble_kernels.backend import Backend
from nybble_kernels.doctor.roofline import memory_bandwidth

NOT_BUILT = "Error: the native CPU kernels are not built. Run `make install`, and use .venv/bin/python."


def new_parser(description: str | None) -> ArgumentParser:
    """A parser with the flags that `start` reads."""
    parser = ArgumentParser(description=description, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs the native kernels built")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16", help="the 16-bit type")
    return parser


def positive(text: str) -> int:
    """The type of a flag that takes a positive integer."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def start(args: Namespace) -> tuple[Backend[Any], float]:
    """The back end, and its device's measured bandwidth in bytes a second. Prints what a report must name."""
    ops: Backend[Any]
    dtype = getattr(torch, args.dtype)
    if args.device == "cpu":
        from nybble_kernels.cpu.backend import CpuBackend

        try:
            ops = CpuBackend(num_threads=torch.get_num_threads(), kv_dtype=dtype)
        except ImportError:
            sys.exit(NOT_BUILT)
        software = f"{torch.get_num_threads()} threads, int8 activations"
    elif torch.cuda.is_available():
        import triton

        from nybble_kernels.triton.backend import TritonBackend

        ops = TritonBackend(torch.device("cuda", torch.cuda.current_device()), dtype=dtype)
        software = f"Triton {triton.__version__}, {args.dtype} activations"
    else:
        sys.exit(f"Error: torch {torch.__version__} sees no GPU. Check the driver, or pass --device cpu.")
    bandwidth = memory_bandwidth(ops.device)
    print(f"{ops.detail}, torch {torch.__version__}, {software}, memory measured at {bandwidth / 1e9:.1f} GB/s")
    return ops, bandwidth
