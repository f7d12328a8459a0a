"""Finds the header of a CSV or TSV table, and reads the rows below it."""

import csv
import io
import logging
import re
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_quantize.data.rows import FORMS, field_name, has_row_fields, is_read

log = logging.getLogger(__name__)

_SEPARATORS = "\t;|,"  # of those that give a header, the first wins: the later ones are likelier part of a name
_NO_SEPARATOR = "\0"  # for a table of one column; no text holds it
_MAX_TITLE_LINES = 20
_FENCE = "```"
_MARKDOWN_RULE = re.compile(
    r"\A(.*\n)[ :|]*\|[ :]*---[ :|-]*$", re.MULTILINE
)  # the line below a Markdown table's header

_Line = tuple[int, list[str]]  # the line on which a row ends, counted from the header, and its cells


def table_records(text: str, path: Path, column: str | None) -> list[tuple[str, object]]:
    """Each row's place, and its cells as a dict by the header's names."""
    if not text.strip():
        return []
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n", _MAX_TITLE_LINES + 1)
    num_title_lines, separator = _find_header(lines, path, column)
    if "".join(lines[:num_title_lines]).strip():
        log.info("Taking line %d of %s for its header.", num_title_lines + 1, path)
    table = _without_markdown("\n".join(lines[num_title_lines:]), title=lines[:num_title_lines])
    is_tab_separated = separator == "\t" or (separator == _NO_SEPARATOR and ".tsv" in path.name.lower())
    try:
        (_, header), *rows = _read_tsv(table, separator) if is_tab_separated else _read(table, separator)
    except _RowError as error:
        cause = f"{path}, line {num_title_lines + error.line_number} is not a row of the table: {error.reason}."
        raise NybbleError(cause, "Put texts in double quotes, and double the quotes inside them.") from None

    names = [field_name(name) for name in header]
    for name in names:
        if is_read(name, column) and names.count(name) > 1:
            raise NybbleError(f"{path} has two columns named {name!r}.", "Rename one of them.")
    records: list[tuple[str, object]] = []
    for line_number, cells in rows:
        padded = cells + [""] * (len(header) - len(cells))
        records.append((f"{path}, line {num_title_lines + line_number}", dict(zip(header, padded, strict=False))))
    return records


class _RowError(Exception):
    """A line that cannot be a row."""

    def __init__(self, line_number: int, reason: str) -> None:
        self.line_number = line_number
        self.reason = reason


def _find_header(lines: list[str], path: Path, column: str | None) -> tuple[int, str]:
    """The number of lines before the first that names a column to read, and that line's separator.

    Only the header decides the separator, because prose is full of every one.
    """
    filled = [index for index, line in enumerate(lines[: _MAX_TITLE_LINES + 1]) if line.strip(f" {_SEPARATORS}")]
    for position, index in enumerate(filled):
        separator, cells = _as_header(lines[index], column)
        below = [lines[later] for later in filled[position + 1 :]]
        if cells and not _is_title(cells, below, column):
            return index, separator
    wanted = "a column that nybble knows of" if column is None else f"the column {column!r}"
    start = "\n".join(filter(str.strip, lines[:4]))[:200]
    raise NybbleError(f"No line at the top of {path} names {wanted}. It starts with {start!r}.", FORMS)


def _is_title(cells: list[str], below: list[str], column: str | None) -> bool:
    """Whether a line that names a column is a title, such as "Conversations", above the real header.

    A first row may hold a column's name too. So the next line must be of another shape, which its own rows have.
    """
    if not below:
        return False
    separator, header = _as_header(below[0], column)
    has_other_shape = len(header) != len(cells) or _count_filled(header) > _count_filled(cells)
    if len(header) < 2 or not has_other_shape:
        return False
    first_row = next(csv.reader(below[1:], delimiter=separator, skipinitialspace=True), header)
    return len(first_row) == len(header)


def _without_markdown(table: str, title: list[str]) -> str:
    """A table that was copied from a page ends at its closing code fence, and may have a rule below its header."""
    if any(line.startswith(_FENCE) for line in title):
        table = table.rsplit(f"\n{_FENCE}", 1)[0]
    return _MARKDOWN_RULE.sub(r"\1", table)


def _as_header(line: str, column: str | None) -> tuple[str, list[str]]:
    """A line's separator and its cells, or no cells if it names no column to read."""
    for separator in _SEPARATORS:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if has_row_fields(cells, column):
            return separator if len(cells) > 1 else _NO_SEPARATOR, cells
    return _NO_SEPARATOR, []


def _read_tsv(table: str, separator: str) -> list[_Line]:
    """Spreadsheets quote a TSV's cells as a CSV's. Other programs quote nothing, so a cell may start with a quote.

    The table is read as a spreadsheet's, unless that fails, or joins lines that are whole rows by themselves.
    """
    try:
        literal = _read(table, separator, is_quoted=False)
    except _RowError:
        return _read(table, separator)
    header = literal[0][1]
    are_whole_rows = all(len(cells) == len(header) for _, cells in literal)
    if any(name.startswith('"') for name in header):
        return _read(table, separator)
    try:
        quoted = _read(table, separator)
    except _RowError:
        return literal
    has_joined_rows = len(header) > 1 and are_whole_rows and len(quoted) < len(literal)
    has_doubled_quotes = '""' in table  # which only a spreadsheet writes
    return literal if has_joined_rows and not has_doubled_quotes else quoted


def _read(table: str, separator: str, *, is_quoted: bool = True) -> list[_Line]:
    """The header and the rows that are not blank."""
    reader = csv.reader(
        io.StringIO(table),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != _NO_SEPARATOR,
        strict=True,
    )
    try:
        header = next(reader)
        rows = [(reader.line_num, header)]
        for cells in reader:
            if _count_filled(cells[len(header) :]) > 0:
                raise _RowError(reader.line_num, f"it has {len(cells)} cells and the header has {len(header)}")
            if _count_filled(cells) > 0:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise _RowError(reader.line_num, str(error)) from None
    return rows


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
