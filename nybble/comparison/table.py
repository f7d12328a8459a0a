"""The result of `compare`: a table that prints, shows in a notebook, and goes into files and pandas."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, overload

from nybble.tables import html_table, html_text, printable, text_table, write_csv
from nybble_model.errors import check_path, format_bytes
from nybble_model.storage.file_errors import writing
from nybble_model.textfiles import write_json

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
    ("KL", "kl", "{:.4f}".format),
    ("Std. error", "kl_stderr", "{:.4f}".format),
    ("Top-1", "top1", "{:.1%}".format),
    ("Perplexity", "perplexity", "{:.2f}".format),
    ("Time", "quantize_seconds", "{:.1f} s".format),
    ("Peak RAM", "peak_memory_bytes", format_bytes),
    ("Peak GPU", "peak_gpu_memory_bytes", format_bytes),
    ("Tokens/s", "decode_tokens_per_s", "{:.1f}".format),
]


class Comparison(Sequence[ComparisonRow]):
    """A sequence of rows, each a dict, so `pandas.DataFrame(comparison)` takes it as it is."""

    def __init__(self, rows: list[ComparisonRow], conditions: Conditions) -> None:
        self.rows = rows
        self.conditions = conditions

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> ComparisonRow: ...

    @overload
    def __getitem__(self, index: slice) -> list[ComparisonRow]: ...

    def __getitem__(self, index: int | slice) -> ComparisonRow | list[ComparisonRow]:
        return self.rows[index]

    def __repr__(self) -> str:
        return "\n".join([text_table(*self._cells()), "", *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        from nybble.figures import html_image  # imports matplotlib

        notes = "<br>".join(map(html_text, self._notes()))
        return f"{html_table(*self._cells())}<p>{notes}</p>{html_image(self.plot(), 'KL divergence against size')}"

    def to_dict(self) -> dict[str, Any]:
        """The conditions, and the rows under "rows"."""
        return {**self.conditions, "rows": self.rows}

    def to_json(self, path: str | Path) -> None:
        """Write `to_dict` as JSON."""
        path = _as_path(path)
        with writing(path):
            write_json(path, self.to_dict())

    def to_csv(self, path: str | Path) -> None:
        """Write the rows, with their keys as the header."""
        write_csv(_as_path(path), self.rows)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """A matplotlib figure of KL divergence against size. With `path`, it is saved in the format of its suffix."""
        from nybble.comparison.plot import draw  # imports matplotlib
        from nybble.figures import save_figure

        figure = draw(self.rows, self.conditions["model"])
        if path is not None:
            save_figure(figure, _as_path(path))
        return figure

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


def _as_path(path: str | Path) -> Path:
    return Path(check_path("path", path)).expanduser()
