"""Writes a checkpoint's model card and its HTML report."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nybble_model.architecture.layout import Layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import format_bytes
from nybble_model.planning.sizes import SizedModel
from nybble_model.storage.file_errors import writing
from nybble_model.storage.manifest import Manifest
from nybble_model.storage.model_card import LICENCE_KEYS, ModelCard, read_source_card, write_card
from nybble_model.storage.origin import origin_of
from nybble_quantize.allocation.schemes import matrix_kinds
from nybble_quantize.quality.card import make_card, title_of
from nybble_quantize.quality.pages import render_page
from nybble_quantize.quality.summary_lines import record_lines

REPORT = "report.html"
_SOURCE_KEYS = ("base_model", "base_model_relation", *LICENCE_KEYS)  # of a card; the source may be another now


@dataclass(frozen=True, slots=True, kw_only=True)
class _MatrixRow:
    """What the report says of one matrix."""

    name: str
    shape: tuple[int, int]
    stored_as: str
    bits: float
    error: float
    sensitivity: float


def write_reports(
    folder: Path, manifest: Manifest, sizes: SizedModel, source: Checkpoint, earlier: ModelCard | None = None
) -> None:
    """Write README.md and report.html into a checkpoint's folder.

    `earlier` is the card of a checkpoint that this one replaces. What its owner wrote there is kept.
    """
    layout = sizes.layout
    kinds = matrix_kinds(layout)
    matrices = {name: _describe(name, manifest, sizes) for name in kinds}
    nbytes = source.nbytes + sum(sizes.matrices[name].nbytes - source.matrices[name].nbytes for name in matrices)
    bits = 8 * nbytes / source.num_parameters
    original = format_bytes(source.published_nbytes)
    size_line = f"{format_bytes(nbytes)}, {bits:.2f} bits a weight with scales (original {original})"
    origin = origin_of(manifest, nbytes=nbytes, num_parameters=source.num_parameters)
    facts = {
        "manifest": manifest,
        "title": title_of(origin),
        "lines": [("Size", size_line), *record_lines(msgspec.to_builtins(manifest))],
        "tables": [matrix for name, matrix in matrices.items() if kinds[name] != "layer"],
        "in_layers": [matrix for name, matrix in matrices.items() if kinds[name] == "layer"],
        "heatmap_rows": _heatmap_rows(layout, matrices),
    }
    with writing(folder / REPORT):
        (folder / REPORT).write_text(render_page(REPORT, facts), encoding="utf-8", errors="replace")
    earlier = earlier or ModelCard()
    own_metadata = {key: value for key, value in earlier.metadata.items() if key not in _SOURCE_KEYS}
    draft = ModelCard(own_metadata | read_source_card(source.folder).licence, earlier.text)
    write_card(folder, make_card(origin, draft))


def _describe(name: str, manifest: Manifest, sizes: SizedModel) -> _MatrixRow:
    size = sizes.matrices[name]
    stored_as = "dense"
    if name in manifest.layers:
        record = manifest.layers[name]
        stored_as = f"{record.bits / record.weights_per_code:g}-bit {record.type}, groups of {record.group_size}"
    return _MatrixRow(
        name=name,
        shape=size.shape,
        stored_as=stored_as,
        bits=8 * size.nbytes / math.prod(size.shape),
        error=manifest.cost.errors[name],
        sensitivity=manifest.sensitivities.get(name, 0),
    )


def _heatmap_rows(layout: Layout, matrices: dict[str, _MatrixRow]) -> dict[str, list[_MatrixRow | None]]:
    """A row for each name within a layer, with a cell for each layer. It is None where a layer has no such matrix."""
    rows: dict[str, list[_MatrixRow | None]] = defaultdict(lambda: [None] * layout.spec.num_layers)
    for index, layer in enumerate(layout.spec.layers):
        for module in layout.matrices(index):
            rows[module.removeprefix(f"{layer.name}.")][index] = matrices[module]
    return dict(rows)
