"""The flags and the back end of a benchmark. Importing this makes a plain checkout's packages importable."""

import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "model"))

from nybble_kernels.backend import Backend
from nybble_kernels.doctor.timing import memory_bandwidth


def new_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs the native kernels built")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16", help="the 16-bit type")
    return parser


def positive(text: str) -> int:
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
            sys.exit("Error: the native CPU kernels are not built. Run `make install`, and use .venv/bin/python.")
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
