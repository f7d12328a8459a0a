"""What the benchmarks' command lines share. Importing this makes a plain checkout's packages importable."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SOURCE_ROOTS = [str(CHECKOUT / name) for name in (".", "server", "quantize", "model", "kernels")]
NOT_BUILT = "Error: the native CPU kernels are not built. Run `make install`, and use .venv/bin/python."

sys.path[:0] = SOURCE_ROOTS


def positive(text: str) -> int:
    """The type of a flag that takes a positive integer."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
