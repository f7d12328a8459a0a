"""Writes a checkpoint's model card and its HTML report."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
import msgspec

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import format_bytes
from nybble_model.planning.sizes import SizedModel
from nybble_model.storage.manifest import Manifest
from nybble_quantize.allocation.schemes import parts_of
from nybble_quantize.quality.summary_lines import record_lines


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrix:
    name: str
    shape: tuple[int, int]
    stored_as: str
    bits: float
    error: float
    sensitivity: float


def write_reports(folder: Path, manifest: Manifest, sizes: SizedModel, source: Checkpoint) -> None:
    layout, matrices = sizes.layout, {}
    for name in parts_of(layout):
        size, layer = sizes.matrices[name], manifest.layers.get(name)
        matrices[name] = Matrix(
            name=name,
            shape=size.shape,
            stored_as=f"{layer.bits / layer.weights_per_code:g}-bit {layer.type}, groups of {layer.group_size}"
            if layer
            else "dense",
            bits=8 * size.nbytes / math.prod(size.shape),
            error=manifest.cost.errors[name],
            sensitivity=manifest.sensitivities[name],
        )
    nbytes = source.nbytes + sum(sizes.matrices[name].nbytes - source.matrices[name].nbytes for name in matrices)
    blocks = [[matrices[name] for name in layout.matrices(layer)] for layer in range(layout.spec.num_layers)]
    bits = 8 * nbytes / source.num_parameters
    size_line = f"{format_bytes(nbytes)}, {bits:.2f} bits a weight with scales (original {format_bytes(source.nbytes)})"
    facts = {
        "manifest": manifest,
        "title": f"{Path(manifest.source.model).name} at {bits:.2f} bits a weight",
        "lines": [("Size", size_line), *record_lines(msgspec.to_builtins(manifest))],
        "matrices": list(matrices.values()),
        "rows": {row[0].name.removeprefix(layout.in_block(0, "")): row for row in zip(*blocks, strict=True)},
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"markdown": _as_markdown, "log": lambda value: math.log(max(value, 1e-12))}
    for template, name in (("report.html", "report.html"), ("card.md", "README.md")):
        (folder / name).write_text(templates.get_template(template).render(facts), encoding="utf-8", errors="replace")


def _as_markdown(text: str) -> str:
    """Names of models and files are the user's text, and must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&#~])", r"\\\1", " ".join(text.split()))
