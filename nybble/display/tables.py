"""Writes a table for a spreadsheet, a terminal or a notebook. Names and other users' text stay text in each."""

import csv
import html
from collections.abc import Mapping, Sequence
from pathlib import Path

from nybble_model.storage.file_errors import writing

# A spreadsheet computes a cell that starts with one of these, even in quotes. The last four are full-width forms.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows that all have the same keys, under a header of those keys. None is an empty cell."""
    with writing(path), path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_spreadsheet_cell, rows[0]))
        for row in rows:
            writer.writerow(_spreadsheet_cell(row[column]) for column in rows[0])


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, num_text_columns: int = 1) -> str:
    """Aligned lines. The first `num_text_columns` are set to the left, and the others, the figures, to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = []
    for line in lines:
        cells = []
        for index, (cell, width) in enumerate(zip(line, widths, strict=True)):
            cells.append(cell.ljust(width) if index < num_text_columns else cell.rjust(width))
        aligned.append("  ".join(cells).rstrip())
    return "\n".join(aligned)


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, num_text_columns: int = 1) -> str:
    """The same table for a notebook."""

    def line(tag: str, cells: Sequence[str]) -> str:
        parts = []
        for index, cell in enumerate(cells):
            side = "left" if index < num_text_columns else "right"
            parts.append(f'<{tag} style="text-align: {side}">{html_text(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def html_text(text: str) -> str:
    """Text for a notebook's HTML. Each dollar sign is in an element of its own, so that no two enclose a formula."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it can neither drive a terminal nor break XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _spreadsheet_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n")):
        return f"'{value}"  # which a spreadsheet takes as the mark of a text
    return value
