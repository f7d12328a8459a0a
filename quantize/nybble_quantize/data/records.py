"""Parses the records of a JSON, CSV or Parquet file or of a Hub data set. `corpora` says what they mean."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, first_line
from nybble_model.textfiles import read_text

Record = tuple[str, object]  # a place in the source, such as "line 3", and what is there

FIELDS = ("text", "messages")  # a record needs one of them
FORMS = 'Give plain text, or JSON lines, JSON, CSV or Parquet whose rows have a "text" or "messages" field.'

_DATASET_ROWS = 10_000  # read from the start of a Hub data set, which may be terabytes
_NOT_BLANK = re.compile(r"\S")
_SEPARATORS = "\t;|,"  # of those that a header holds, the first wins: the later ones are likelier part of a name
_NO_SEPARATOR = "\0"  # no text holds it


def field_name(name: object) -> str:
    """A column's name or an object's key, without the case and the spaces that people vary."""
    return str(name).strip().lower()


def numbered(values: Iterable[object]) -> Iterator[Record]:
    """Records whose places are "row 1", "row 2" and so on."""
    for number, value in enumerate(values, 1):
        yield f"row {number}", value


def json_records(path: Path) -> Iterator[Record]:
    """Each JSON value in a file. JSON lines have one on each line, and a JSON document is a single one."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    line_number = 1
    start = 0
    found = _NOT_BLANK.search(text)
    while found:
        line_number += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = f"In {path}, what begins on line {line_number} is not valid JSON ({first_line(error)})."
            raise NybbleError(cause, FORMS) from None
        yield f"line {line_number}", value
        found = _NOT_BLANK.search(text, end)


def table_records(path: Path) -> Iterator[Record]:
    """Each row of a CSV or TSV file, as a dict by the header's names."""
    text = read_text(path).lstrip("\n")
    if not text.strip():
        return
    separator = _separator_of(text.partition("\n")[0])
    text = text.removeprefix(f"sep={separator}\n")  # Excel's line before the header
    has_columns = separator != _NO_SEPARATOR
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=has_columns)
    try:
        header = [field_name(name) for name in next(reader, [])]
        if set(header).isdisjoint(FIELDS):
            raise NybbleError(f'The first line of {path} names no "text" or "messages" column.', FORMS)
        for cells in reader:
            if not _are_blank(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells and the header has {len(header)}")
            if not _are_blank(cells):
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        cause = f"{path}, line {reader.line_num} is not a row of the table: {error}."
        raise NybbleError(cause, "Put texts in double quotes, and double the quotes inside them.") from None


def parquet_records(path: Path) -> Iterator[Record]:
    """Each row of a Parquet file, as a dict."""
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            wanted = [name for name in table.schema_arrow.names if field_name(name) in FIELDS]
            return numbered(table.read(wanted or None).to_pylist())  # with none wanted, an error names the others
    except (OSError, ArrowException) as error:
        raise NybbleError(f"Cannot read {path}: {first_line(error)}.", "Check the path, or save it again.") from None


def dataset_records(name: str, config: str = "", split: str = "") -> Iterator[Record]:
    """The first rows of a Hub data set, as dicts."""
    try:
        from datasets import load_dataset
    except ImportError:
        raise NybbleError("Hub data sets need the datasets library.", "Install nybble's `datasets` extra.") from None
    try:
        rows: Iterable[Any] = load_dataset(name, config or None, split=split or "train", streaming=True)
        return numbered(list(islice(rows, _DATASET_ROWS)))
    except Exception as error:  # it raises its HTTP and file libraries' errors as well as its own
        remedy = "Write it as dataset:NAME[:CONFIG[:SPLIT]], and log in with `hf auth login` if it is gated."
        raise NybbleError(f"Cannot read the data set {name}: {first_line(error)}.", remedy) from None


def _separator_of(header: str) -> str:
    """Only the header is sniffed, because prose is full of every separator."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header, delimiters=_SEPARATORS).delimiter
    except csv.Error:  # the table has one column
        return _NO_SEPARATOR


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
