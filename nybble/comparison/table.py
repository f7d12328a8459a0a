"""The result of `compare`: a table that prints, shows in a notebook, and goes into files and pandas."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

from nybble.display.result_table import ResultTable
from nybble.display.tables import html_table, html_text, printable, text_table
from nybble_model.errors import format_bytes
from nybble_quantize.quality.summary_lines import format_kl

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ComparisonRow(TypedDict):
    """One checkpoint's figures. docs/compare.md explains each."""

    name: str
    method: str
    bits: float | None
    allocation: str | None
    bits_per_weight: float
    size_bytes: int
    kl: float
    kl_stderr: float | None
    top1: float
    perplexity: float
    original_perplexity: float
    num_tokens: int
    quantize_seconds: float | None
    peak_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None
    decode_tokens_per_s: float | None
    checkpoint: str


class Conditions(TypedDict):
    """What all the rows have in common."""

    model: str
    original_bytes: int
    calibration: str | None  # None if no row was calibrated
    text: str
    num_windows: int
    seq_len: int
    as_served: bool
    device: str
    threads: int


# The title, the key and the format of each column that is shown. One that is empty in every row is left out.
_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Name", "name", str),
    ("Allocation", "allocation", str),
    ("Bits/weight", "bits_per_weight", "{:.2f}".format),
    ("Size", "size_bytes", format_bytes),
    ("KL", "kl", format_kl),
    ("Std. error", "kl_stderr", format_kl),
    ("Top-1", "top1", "{:.1%}".format),
    ("Perplexity", "perplexity", "{:.2f}".format),
    ("Time", "quantize_seconds", "{:.1f} s".format),
    ("Peak RAM", "peak_memory_bytes", format_bytes),
    ("Peak GPU", "peak_gpu_memory_bytes", format_bytes),
    ("Tokens/s", "decode_tokens_per_s", "{:.1f}".format),
]


class Comparison(ResultTable[ComparisonRow]):
    """A row for each checkpoint, under its `Conditions`. Its plot is of KL divergence against size."""

    def __repr__(self) -> str:
        return "\n".join([text_table(*self._cells()), "", *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        from nybble.display.figures import html_image  # imports matplotlib

        notes = "<br>".join(map(html_text, self._notes()))
        return f"{html_table(*self._cells())}<p>{notes}</p>{html_image(self.plot(), 'KL divergence against size')}"

    def _draw(self, model: str) -> "Figure":
        from nybble.comparison.plot import draw

        return draw(self.rows, model)

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        rows: list[dict[str, Any]] = [dict(row) for row in self.rows]
        columns = [column for column in _COLUMNS if any(row[column[1]] is not None for row in rows)]
        cells = [["-" if row[key] is None else show(row[key]) for _, key, show in columns] for row in rows]
        return [title for title, _, _ in columns], cells

    def _notes(self) -> list[str]:
        conditions = self.conditions
        first = self.rows[0]
        size = format_bytes(conditions["original_bytes"])
        precision = "as served" if conditions["as_served"] else "in float32"
        notes = [
            f"Original: {conditions['model']}, {size}, perplexity {first['original_perplexity']:.2f}.",
            f"Scored {precision} on {first['num_tokens']} tokens of {conditions['text']}.",
        ]
        if conditions["calibration"] is not None:
            notes.append(f"Calibration text: {conditions['calibration']}.")
        notes.append(f"Device: {conditions['device']}. Threads: {conditions['threads']}.")
        return notes
