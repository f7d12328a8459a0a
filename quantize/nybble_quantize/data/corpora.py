"""Reads calibration and evaluation text, in the forms in which people have it."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, first_line
from nybble_model.textfiles import read_text

CALIBRATION = Path(__file__).parent / "corpus" / "calibration.jsonl"
HELD_OUT = Path(__file__).parent / "corpus" / "heldout.jsonl"
HELD_OUT_NAME = "built-in held-out text"
DATASET = "dataset:"  # then NAME[:CONFIG[:SPLIT]]

Row = str | list[dict[str, Any]]  # a text or a conversation
Records = Iterable[tuple[str, object]]  # each with its place in the file

_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_HAVE_ROWS = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet")
_FIELDS = ("text", "messages")
_FORMS = 'Give plain text, or JSON lines, JSON, CSV or Parquet whose rows have a "text" or "messages" field.'
_DATASET_ROWS = 10_000  # read from the start of a Hub data set, which may be terabytes


def read_rows(source: str | Path) -> list[Row]:
    path = Path(source).expanduser()
    records: Records
    if is_plain_text(source):
        records = [("", read_text(path))]
    elif str(source).startswith(DATASET):
        records = _dataset(*str(source).removeprefix(DATASET).split(":", 2))
    elif path.suffix.lower() == ".parquet":
        records = _parquet(path)
    else:
        records = (_json if path.suffix.lower() in _JSON_SUFFIXES else _table)(read_text(path), path)
    rows = (_row(record, f"{source}, {place}") for place, record in records)
    if not (kept := [row for row in rows if (row.strip() if isinstance(row, str) else row)]):
        raise NybbleError(f"{source} holds no text.", _FORMS)
    return kept


def is_plain_text(source: str | Path) -> bool:
    return not str(source).startswith(DATASET) and Path(source).suffix.lower() not in _HAVE_ROWS


def short_name(source: str) -> str:
    """For records that are published, without the folders of this machine."""
    return source if source.startswith(DATASET) else Path(source).name


def _row(record: object, where: str) -> Row:
    if isinstance(record, str):
        return record
    fields = _lower_keys(record) if isinstance(record, dict) else {"messages": record}
    text, messages = (fields.get(name) for name in _FIELDS)
    if isinstance(text, str) and (text or not messages):
        return text
    if isinstance(messages, str) and messages.strip():  # a table's cell
        messages = _parse(messages, where)
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        turns = [_lower_keys(message) for message in messages]
        if all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
            return [turn | {"role": turn["role"].strip().lower()} for turn in turns]
    if fields.keys() & _FIELDS and not text and not messages:
        return ""
    found = f" Its fields are {', '.join(map(repr, islice(fields, 8)))}." if isinstance(record, dict) else ""
    cause = f'{where} has neither a "text" string nor "messages" with a role and content each.{found}'
    raise NybbleError(cause, _FORMS)


def _lower_keys(record: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{where} is not valid JSON ({first_line(error)}).", _FORMS) from None


def _json_lines(text: str, path: Path) -> Records:
    lines = ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return ((place, _parse(line, f"{path}, {place}")) for place, line in lines)


def _json(text: str, path: Path) -> Records:
    """A list of rows, one row, or JSON lines. Tools save each of them under either name."""
    try:
        value = _parse(text, str(path)) if text.strip() else []
    except NybbleError:
        if path.suffix.lower() == ".json" and not text.strip().partition("\n")[0].rstrip().endswith("}"):
            raise
        return _json_lines(text, path)
    if isinstance(value, dict):
        texts = _lower_keys(value).get("text")
        value = texts if isinstance(texts, list) else [value]
    is_one_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in _lower_keys(value[0])
    return _numbered(value if isinstance(value, list) and not is_one_chat else [value])


def _table(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """The separator is the one that finds our field in the header, since prose is full of all of them."""
    csv.field_size_limit(2**31 - 1)
    text = text.lstrip("\n")
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if text[:4].lower() == "sep=" and text[5:6] == "\n":  # as Excel writes
        separators, text = text[4], text[6:]
    for separator in separators:
        header = [name.strip(' "').lower() for name in text.partition("\n")[0].split(separator)]
        if set(header) & set(_FIELDS):
            break
    else:
        if text.strip():
            raise NybbleError(f'The first line of {path} names no "text" or "messages" column.', _FORMS)
        return
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=len(header) > 1)
    try:
        for cells in islice(reader, 1, None):
            if len(header) == 1:  # then a separator is part of the text
                cells = [separator.join(cells)]
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"it has {len(cells)} cells and the header has {len(header)}")
            if any(map(str.strip, cells)):
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        cause = f"{path}, line {reader.line_num} is not a row of the table: {error}."
        raise NybbleError(cause, "Put texts in double quotes, and double the quotes inside them.") from None


def _parquet(path: Path) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            wanted = [name for name in table.schema_arrow.names if name.strip().lower() in _FIELDS]
            return _numbered(table.read(wanted or None).to_pylist())
    except (OSError, ArrowException) as error:
        raise NybbleError(f"Cannot read {path}: {first_line(error)}.", "Check the path, or save it again.") from None


def _dataset(name: str, config: str = "", split: str = "") -> Records:
    try:
        from datasets import load_dataset
    except ImportError:
        raise NybbleError("Hub data sets need the datasets library.", "Install nybble's `datasets` extra.") from None
    try:
        rows = load_dataset(name, config or None, split=split or "train", streaming=True)
        return _numbered(list(islice(rows, _DATASET_ROWS)))
    except Exception as error:  # it raises its HTTP and file libraries' errors as well as its own
        remedy = f"Write it as {DATASET}NAME[:CONFIG[:SPLIT]], and log in with `hf auth login` if it is gated."
        raise NybbleError(f"Cannot read the data set {name}: {first_line(error)}.", remedy) from None


def _numbered(records: list[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))
