"""Draws shares by layer and projection as a heat map."""

from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from nybble.display.figures import STYLE

_MOST_LABELLED_LAYERS = 36  # with more, a cell is too narrow for its number
_LEAST_PERCENT = 1e-3  # where the log scale ends, so that one dead matrix does not take up all the colours


def draw_heat_map(shares: Mapping[str, Sequence[float | None]], title: str, footnote: str) -> Figure:
    """A row for each projection and a column for each layer, coloured on a log scale. None is left blank."""
    percents = np.ma.masked_invalid(100 * np.array(list(shares.values()), dtype=float))
    num_rows, num_layers = percents.shape
    shown = np.ma.maximum(percents, _LEAST_PERCENT)
    norm = LogNorm(shown.min(), max(shown.max(), 2 * shown.min()))
    with matplotlib.rc_context(STYLE):
        width = min(12, max(7, 3 + 0.3 * num_layers))
        figure = Figure(figsize=(width, 1.4 + 0.32 * num_rows), layout="constrained")
        axes = figure.subplots()
        edges = np.arange(num_layers + 1) - 0.5, np.arange(num_rows + 1) - 0.5
        mesh = axes.pcolormesh(*edges, shown, norm=norm, cmap="viridis")
        axes.invert_yaxis()
        axes.set_yticks(range(num_rows), list(shares))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel(f"Layer\n{footnote}")
        figure.suptitle(title)

        ticks = LogLocator(subs=(1, 2, 5) if norm.vmax and norm.vmax > 3 * shown.min() else range(1, 10))
        colorbar = figure.colorbar(mesh, ticks=ticks, format="{x:g}%", pad=0.01)
        colorbar.ax.yaxis.set_minor_formatter(NullFormatter())
        if num_layers <= _MOST_LABELLED_LAYERS:
            for row, layer in np.argwhere(~np.ma.getmaskarray(percents)):
                color = "black" if norm(shown[row, layer]) > 0.6 else "white"
                axes.text(layer, row, _label(percents[row, layer]), color=color, fontsize=7, ha="center", va="center")
    return figure


def _label(percent: float) -> str:
    """At most three characters."""
    if percent >= 9.95:
        return f"{percent:.0f}"
    return f"{percent:.1f}" if percent >= 0.995 else f"{percent:.2f}".removeprefix("0")
