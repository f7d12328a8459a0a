"""Reads calibration and evaluation data, in the forms in which people have it, as texts and conversations."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, first_line
from nybble_model.textfiles import read_text
from nybble_quantize.data import records
from nybble_quantize.data.records import FIELDS, FORMS, Record

CALIBRATION = Path(__file__).parent / "corpus" / "calibration.jsonl"
HELD_OUT = Path(__file__).parent / "corpus" / "heldout.jsonl"
HELD_OUT_NAME = "built-in held-out text"
DATASET = "dataset:"  # then NAME[:CONFIG[:SPLIT]]

Conversation = list[dict[str, Any]]
Row = str | Conversation

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")


def read_rows(source: str | Path) -> list[Row]:
    """The texts and conversations of a file or a `dataset:` name, without the blank ones. Plain text is one row."""
    rows = []
    for place, record in _read_records(source):
        row = _as_row(record, f"{source}, {place}")
        is_blank = not row or (isinstance(row, str) and row.isspace())
        if not is_blank:
            rows.append(row)
    if not rows:
        raise NybbleError(f"{source} holds no text.", FORMS)
    return rows


def is_plain_text(source: str | Path) -> bool:
    """Whether a source is a file with no rows of its own, going by its name."""
    if str(source).startswith(DATASET):
        return False
    return Path(source).suffix.lower() not in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet")


def short_name(source: str) -> str:
    """A source's name without the folders of this machine, for records that are published."""
    if not source.startswith(DATASET):
        return Path(source).name
    name, colon, config_and_split = source.removeprefix(DATASET).partition(":")
    if Path(name).expanduser().exists():  # the datasets library takes a folder too
        name = Path(name).expanduser().resolve().name
    return f"{DATASET}{name}{colon}{config_and_split}"


def _read_records(source: str | Path) -> Iterable[Record]:
    path = Path(source).expanduser()
    if is_plain_text(source):
        return [("line 1", read_text(path))]
    if str(source).startswith(DATASET):
        return records.dataset_records(*str(source).removeprefix(DATASET).split(":", 2))
    if path.suffix.lower() in _JSON_SUFFIXES:
        return _unpack_lists(records.json_records(path))
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return records.table_records(path)
    return records.parquet_records(path)


def _unpack_lists(values: Iterable[Record]) -> Iterator[Record]:
    """A JSON value is one record, unless it is a list of them or {"text": [...]}."""
    for place, value in values:
        if isinstance(value, dict) and isinstance(_fields_of(value).get("text"), list):
            value = _fields_of(value)["text"]
        if isinstance(value, list) and not _begins_with_message(value):
            for row_place, item in records.numbered(value):
                yield f"{row_place} of the list at {place}", item
        else:
            yield place, value


def _begins_with_message(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and "role" in _fields_of(items[0])


def _as_row(record: object, where: str) -> Row:
    """A record's text, or else its conversation. A record whose fields are both empty gives an empty text."""
    if isinstance(record, str):
        return record
    fields = _fields_of(record) if isinstance(record, dict) else {"messages": record}
    text = fields.get("text")
    messages = fields.get("messages")
    if isinstance(text, str) and text:
        return text
    if isinstance(messages, str) and messages.strip():  # a table's cell
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError) as error:
            raise NybbleError(f"{where} is not valid JSON ({first_line(error)}).", FORMS) from None
    if isinstance(messages, list) and all(map(_is_message, messages)):
        return [_as_message(message) for message in messages]
    if fields.keys() & FIELDS and not text and not messages:
        return ""

    cause = f'{where} has neither a "text" string nor "messages" with a role and content each.'
    if isinstance(record, dict):
        names = ", ".join(map(repr, list(fields)[:8]))
        cause += f" Its fields are {names}."
    raise NybbleError(cause, FORMS)


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _fields_of(value)
    return isinstance(fields.get("role"), str) and isinstance(fields.get("content"), str)


def _as_message(value: dict[Any, Any]) -> dict[str, Any]:
    message = _fields_of(value)
    message["role"] = message["role"].strip().lower()
    return message


def _fields_of(record: dict[Any, Any]) -> dict[str, Any]:
    return {records.field_name(key): value for key, value in record.items()}
