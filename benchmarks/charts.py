"""The matplotlib style that the benchmarks' plots share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def drawing(path: Path, *, size: tuple[float, float], columns: int = 1) -> Iterator[list[Any]]:
    """Gives a row of matplotlib's axes, and then saves them. The same figures give the same SVG file."""
    import matplotlib.pyplot as plt

    style = {"svg.fonttype": "none", "svg.hashsalt": "nybble", "axes.spines.top": False, "axes.spines.right": False}
    with plt.rc_context(style):
        figure, axes = plt.subplots(1, columns, figsize=size, layout="constrained", sharey=True, squeeze=False)
        yield list(axes[0])
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
