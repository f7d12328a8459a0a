"""The result of `sensitivity`: a table that prints, shows as a heat map in a notebook, and goes into CSV and pandas."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from nybble.display.result_table import ResultTable
from nybble.display.tables import html_table, html_text, printable, text_table
from nybble_model.architecture.layout import Layout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NUM_LISTED = 10  # of the most sensitive matrices


class SensitivityRow(TypedDict):
    """One matrix. `kl` and `share` are None if its weights are too large to quantize."""

    name: str
    layer: int | None  # None for the embedding and the head
    projection: str  # its name within the layer
    num_weights: int
    kl: float | None  # in nats for each token
    share: float | None  # of the sum of `kl`


def sensitivity_rows(layout: Layout, kl: Mapping[str, float]) -> list[SensitivityRow]:
    """A row for each module in `kl`."""
    shapes = layout.matrices(None)
    places: dict[str, tuple[int | None, str]] = {layout.head: (None, "head")}
    places[layout.names.embedding] = None, "embedding and head" if layout.spec.tie_word_embeddings else "embedding"
    places |= dict.fromkeys(layout.token_tables[1:], (None, "per-layer embeddings"))
    for index, layer in enumerate(layout.spec.layers):
        shapes |= layout.matrices(index)
        places |= {module: (index, module.removeprefix(f"{layer.name}.")) for module in layout.matrices(index)}

    finite = {module: value for module, value in kl.items() if math.isfinite(value)}
    total = sum(finite.values()) or 1
    rows = []
    for module in kl:
        layer_index, projection = places[module]
        row = SensitivityRow(
            name=module,
            layer=layer_index,
            projection=projection,
            num_weights=math.prod(shapes[module]),
            kl=finite.get(module),
            share=finite[module] / total if module in finite else None,
        )
        rows.append(row)
    return rows


class Sensitivities(ResultTable[SensitivityRow]):
    """A row for each matrix. Its plot is a heat map by layer and projection."""

    def __repr__(self) -> str:
        by_layer = text_table(*self._layer_cells())
        ranking = text_table(*self._ranking_cells())
        return "\n\n".join(["Each matrix's share of the KL divergence:", by_layer, ranking, printable(self._note())])

    def _repr_html_(self) -> str:
        from nybble.display.figures import html_image

        image = html_image(self.plot(), "Sensitivity by layer and projection")
        return f"{image}{html_table(*self._ranking_cells())}<p>{html_text(self._note())}</p>"

    def _draw(self, model: str) -> "Figure":
        from nybble.sensitivities.heat_map import draw_heat_map

        title = f"{model}: share of the KL divergence at {self.conditions['bits']} bits"
        outside = [f"{row['projection']} {_percent(row['share'])}" for row in self.rows if row["layer"] is None]
        return draw_heat_map(self._shares(), title, f"Outside the layers: {', '.join(outside)}")

    def _shares(self) -> dict[str, list[float | None]]:
        """For each projection, its share in each layer."""
        num_layers = 1 + max(row["layer"] or 0 for row in self.rows)
        shares: dict[str, list[float | None]] = {}
        for row in self.rows:
            if row["layer"] is not None:
                shares.setdefault(row["projection"], [None] * num_layers)[row["layer"]] = row["share"]
        return shares

    def _layer_cells(self) -> tuple[list[str], list[list[str]]]:
        shares = self._shares()
        short_names = [name.rpartition(".")[2] for name in shares]
        names = short_names if len(set(short_names)) == len(shares) else list(shares)
        cells = []
        for index, in_layer in enumerate(zip(*shares.values(), strict=True)):
            cells.append([str(index), *map(_percent, in_layer), _percent(_sum(in_layer))])
        sums = [_sum(column) for column in shares.values()]
        cells.append(["All", *map(_percent, sums), _percent(sum(sums))])
        return ["Layer", *names, "All"], cells

    def _ranking_cells(self) -> tuple[list[str], list[list[str]]]:
        """The most sensitive matrices, and the embedding and the head wherever they rank."""
        ranked = sorted(self.rows, key=lambda row: math.inf if row["kl"] is None else row["kl"], reverse=True)
        cells = []
        for rank, row in enumerate(ranked, start=1):
            if rank <= _NUM_LISTED or row["layer"] is None:
                kl = "-" if row["kl"] is None else f"{row['kl']:.2e}"
                cells.append([row["name"], str(rank), f"{row['num_weights']:,}", kl, _percent(row["share"])])
        return ["Matrix", "Rank", "Weights", "KL", "Share"], cells

    def _note(self) -> str:
        total = _sum([row["kl"] for row in self.rows])
        return (
            "Predicted for --method {method} at {bits} bits in groups of {group_size}, "
            "on {num_tokens} tokens ({text}). The sum is {total:.3g} nats for each token."
        ).format(total=total, **self.conditions)


def _sum(values: Sequence[float | None]) -> float:
    return sum(value for value in values if value is not None)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
